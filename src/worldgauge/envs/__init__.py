"""Gymnasium environments: collecting, branching and shifting them."""
