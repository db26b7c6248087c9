"""Rejection sampling under an envelope: log_target(x) ≤ log_bound + proposal.log_prob(x).

Let f = exp(log_target), q be the proposal density and M = exp(log_bound), so that f ≤ M q
everywhere. A point x ~ q is accepted with probability f(x) / (M q(x)). The accepted points follow
f, restricted to the support of q.
"""

from jaxsample.rejection.envelope import Proposal
from jaxsample.rejection.exact_count import Draws, sample
from jaxsample.rejection.fitting import fit_envelope
from jaxsample.rejection.fixed_shape import Masked, masked
from jaxsample.rejection.log_concave import AdaptiveDraws, adaptive

__all__ = [
    "AdaptiveDraws",
    "Draws",
    "Masked",
    "Proposal",
    "adaptive",
    "fit_envelope",
    "masked",
    "sample",
]
