"""Fast variates with the signatures of `jax.random`, for ordinary JAX keys.

For the same key, their values differ from those of `jax.random`.
"""

from jaxsample.random.families import (
    beta,
    binomial,
    chisquare,
    gamma,
    inverse_gamma,
    loggamma,
    poisson,
    polya_gamma,
    t,
    truncated_normal,
    wald,
)
from jaxsample.random.multivariate import dirichlet, inverse_wishart, normal_from_precision, wishart
from jaxsample.random.variates import bernoulli, bits, categorical, exponential, normal, uniform

__all__ = [
    "bernoulli",
    "beta",
    "binomial",
    "bits",
    "categorical",
    "chisquare",
    "dirichlet",
    "exponential",
    "gamma",
    "inverse_gamma",
    "inverse_wishart",
    "loggamma",
    "normal",
    "normal_from_precision",
    "poisson",
    "polya_gamma",
    "t",
    "truncated_normal",
    "uniform",
    "wald",
    "wishart",
]
