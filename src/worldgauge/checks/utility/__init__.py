"""The `utility` check and its parts."""
