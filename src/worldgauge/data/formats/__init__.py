"""One reader for each way of storing episodes. Each converts to our time convention."""
