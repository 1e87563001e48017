"""Dask arrays: rows that stay on the workers of the user's cluster."""
