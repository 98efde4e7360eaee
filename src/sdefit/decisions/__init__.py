"""Choosing controls with a model: their risk, the best one, and the next to try."""
