"""The hard constraint: a diffusion that is positive semidefinite by construction."""
