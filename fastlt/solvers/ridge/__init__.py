"""Kernel ridge regression: minimise sum_i w_i (y_i - f(x_i))^2 + alpha |f|^2.

With S = diag(sqrt(w)), the coefficients of f are S z, where (S K S + alpha I) z = S y.
"""
