"""Bayesian ridge regression from normal equations: evidence, selection and constraints."""
