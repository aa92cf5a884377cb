"""Arrays from any library."""
