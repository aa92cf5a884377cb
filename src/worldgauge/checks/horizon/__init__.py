"""The `horizon` check and its parts."""
