"""Where the arithmetic runs. A back end owns the data and the state of a solver, and offers it coarse steps."""
