"""Rows from tracked paths: the equation conditional on the previous state."""
