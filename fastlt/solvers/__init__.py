"""Algorithms, each written once and handed a back end."""
