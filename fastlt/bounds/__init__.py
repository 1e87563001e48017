"""Generalisation bounds as pure functions of numbers.

They broadcast over arrays, round towards the safe side, and raise ValueError for an argument out of range.
"""

from fastlt.bounds.binomial import classical_compression_bound, clopper_pearson_upper, compression_bound, union_delta
from fastlt.bounds.divergence import dropout_kl, gaussian_kl, kl_inv_lower, kl_inv_upper
from fastlt.bounds.pac_bayes import (
    chernoff_upper,
    finite_class_bound,
    gaussian_margin_bound,
    majority_vote_bound,
    mc_risk_upper,
    occam_bound,
    pac_bayes_catoni,
    pac_bayes_kl,
    pac_bayes_lambda,
    pac_bayes_linear,
    pac_bayes_mcallester,
    pac_bayes_split_kl,
    phi_bar,
    tandem_bound,
)
from fastlt.bounds.stability import (
    kernel_ridge_loo,
    stability_bound,
    stability_ridge,
    stability_sgd_convex,
    stability_sgd_nonconvex,
    stability_svm,
)
from fastlt.bounds.uniform import (
    hinge_loss,
    l1_network_norms,
    rademacher_bound,
    rademacher_l1_network,
    rademacher_margin_bound,
    ramp_loss,
    vc_bound,
    vc_dim_halfspace,
    vc_dim_sign_network,
)

__all__ = [
    "chernoff_upper",
    "classical_compression_bound",
    "clopper_pearson_upper",
    "compression_bound",
    "dropout_kl",
    "finite_class_bound",
    "gaussian_kl",
    "gaussian_margin_bound",
    "hinge_loss",
    "kernel_ridge_loo",
    "kl_inv_lower",
    "kl_inv_upper",
    "l1_network_norms",
    "majority_vote_bound",
    "mc_risk_upper",
    "occam_bound",
    "pac_bayes_catoni",
    "pac_bayes_kl",
    "pac_bayes_lambda",
    "pac_bayes_linear",
    "pac_bayes_mcallester",
    "pac_bayes_split_kl",
    "phi_bar",
    "rademacher_bound",
    "rademacher_l1_network",
    "rademacher_margin_bound",
    "ramp_loss",
    "stability_bound",
    "stability_ridge",
    "stability_sgd_convex",
    "stability_sgd_nonconvex",
    "stability_svm",
    "tandem_bound",
    "union_delta",
    "vc_bound",
    "vc_dim_halfspace",
    "vc_dim_sign_network",
]
