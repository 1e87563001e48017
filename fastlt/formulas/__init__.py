"""Element-wise formulas, written once in plain NumPy.

They run as they stand on arrays, and every back end compiles them by calling them on `backends.tracing.Value`s.
So a formula may use operators, `np.where` and the ufuncs that `Value` has a method for, and may branch in Python on
options but never on data. Literals take the precision of the value that they meet.
"""
