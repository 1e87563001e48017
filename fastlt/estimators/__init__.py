"""Validation and scikit-learn conventions around the solvers."""
