"""The model protocol, wrappers and baselines."""
