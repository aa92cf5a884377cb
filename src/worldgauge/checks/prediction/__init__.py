"""The `prediction` check and its parts."""
