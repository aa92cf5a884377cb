"""Planners and search."""
