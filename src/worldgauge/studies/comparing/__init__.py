"""Did it get better or worse? `compare`."""
