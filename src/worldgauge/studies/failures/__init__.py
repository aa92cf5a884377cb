"""Where does it fail? `find_failures`."""
