"""Experiments, their controls, and the tables that they come from."""
