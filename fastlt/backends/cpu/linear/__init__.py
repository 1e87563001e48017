"""Linear machines: minimise penalty(w) + sum_i c_i loss(distance from w . x_i to [low_i, high_i]).

An interval of [1, inf) or (-inf, -1] gives a classifier, and [y - epsilon, y + epsilon] a regression. The loss is the
distance or its square. Row i has the dual variable beta_i, and with the L2 penalty w = sum_i beta_i x_i at the optimum.
"""
