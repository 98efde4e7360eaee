"""Rows from snapshots: the equation integrated against test functions."""
