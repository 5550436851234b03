"""Lipschitz constants of a model as a function of its input."""
