"""The `shift` check and its parts."""
