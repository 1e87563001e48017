"""Train a distribution over a network's weights on a PAC-Bayes bound, and compare the bound with the test error."""

from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import fastlt

pixels, digits = load_digits(return_X_y=True)
X, X_test, y, y_test = train_test_split(pixels / 16, digits, random_state=0)

network = fastlt.StochasticMLPClassifier((64,), max_iter=30)
certificate = fastlt.certify(network, X, y, method="pac-bayes", random_state=0)
print(certificate)

measured = fastlt.gibbs_risk(certificate.model, X_test, y_test, random_state=0)
print(f"On {len(y_test)} new rows, a random draw of the network errs at a rate of {measured.risk:.3f}.")
