"""Train a model and prove a bound on its risk on new data: `certify`, and one file for each method."""
