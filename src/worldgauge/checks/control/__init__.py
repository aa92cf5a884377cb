"""The `control` check and its parts."""
