"""The `actions` check and its parts."""
