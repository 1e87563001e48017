"""The CPU back end: Numba loops around vector routines that are generated for the target processor."""
