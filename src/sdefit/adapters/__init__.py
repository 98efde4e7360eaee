"""Handing a model to other tools. Each module imports its library, which is an extra of the same name."""
