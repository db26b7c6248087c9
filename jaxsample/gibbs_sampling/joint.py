"""Gibbs kernels derived from a joint log density or an energy."""

from collections.abc import Callable, Mapping
from typing import Any

from jax import Array
from jax.typing import ArrayLike

from jaxsample.core.partition import partition_function
from jaxsample.core.validation import NumericInput, as_scalar, check_callable
from jaxsample.gibbs_sampling.blocks import slice_sampling
from jaxsample.gibbs_sampling.blocks.base import Rest
from jaxsample.gibbs_sampling.blocks.density import Support
from jaxsample.gibbs_sampling.blocks.enumeration import enumeration
from jaxsample.gibbs_sampling.factory import Scan, gibbs
from jaxsample.gibbs_sampling.kernel import UNNAMED_VARIABLE
from jaxsample.kernel import Kernel


def gibbs_from_density(
    log_density: Callable[[dict[str, Any], Any], ArrayLike],
    supports: Mapping[str, Support] | None = None,
    params: Any = None,
    *,
    values: Mapping[str, NumericInput] | None = None,
    scan: Scan = "systematic",
) -> Kernel:
    """Return a Gibbs kernel for `p(x) ∝ exp(log_density(x, params))`, with no conditionals.

    Each variable in `supports` gets a `js.slice` block, and each in `values` a `js.enumeration`
    block. Both update one element at a time, and drop the terms of the final sum that do not
    depend on the variable.

    Args:
        log_density: `log_density(position, params)` is the joint log density, up to a constant, of
            a dict of one chain's variables.
        supports: Maps the name of each continuous variable to its support, as for `js.slice`.
            Write an interval as a tuple.
        params: Passed to `log_density`. Its numeric leaves are traced, so new values do not
            recompile.
        values: Maps the name of each discrete variable to the values that its elements can take.
        scan: The order of the variables, as for `js.gibbs`.

    Returns:
        A kernel for `js.sample`, whose position is a dict of the variables.

    Raises:
        TypeError: If `supports` or `values` is not a mapping, both are empty, or `log_density`
            does not take two arguments.
        ValueError: If a name is in both mappings, or a support or a list of values is invalid.

    Examples:
        >>> def log_density(position, rate):
        ...     return -rate * position["time"]
        >>> kernel = js.gibbs_from_density(log_density, {"time": "positive"}, params=2.0)
        >>> draws = js.sample(key, kernel, {"time": 1.0}, num_draws=10).draws
        >>> bool(np.all(draws["time"] > 0))
        True
    """
    check_callable(log_density, "log_density", ("position", "params"))
    supports, values = supports or {}, values or {}
    if not (isinstance(supports, Mapping) and isinstance(values, Mapping) and (supports or values)):
        raise TypeError(
            "supports and values must be dicts that name at least one variable, such as "
            "supports={'rate': 'positive'} for continuous variables and values={'k': range(10)} "
            f"for discrete ones, but got supports={supports!r:.80} and values={values!r:.80}."
        )
    if duplicates := set(supports) & set(values):
        raise ValueError(f"{sorted(duplicates)} cannot be both in supports and in values.")
    for name, support in supports.items():
        if isinstance(support, list | range):
            raise ValueError(
                f"supports[{name!r}] is {support!r:.80}. Write an interval as a tuple (low, high), "
                "and list a discrete variable's values under `values`."
            )
    conditional = partition_function(log_density).wrap_with_adapter(_evaluate_conditional)
    energy = conditional.wrap_with_adapter(_negate_result)
    blocks = {name: slice_sampling.slice(conditional, supports[name]) for name in supports}
    blocks |= {name: enumeration(energy, values[name]) for name in values}
    return gibbs(blocks, params, scan=scan)


def gibbs_from_energy(
    energy: Callable[[Any, Any], ArrayLike],
    values: NumericInput | Mapping[str, NumericInput],
    params: Any = None,
    *,
    scan: Scan = "systematic",
) -> Kernel:
    """Return a single-site Gibbs kernel for `p(x) ∝ exp(−energy(x, params))` over discrete `x`.

    Each element is drawn in turn from its exact conditional, as in `js.enumeration`.

    Args:
        energy: `energy(x, params)` is the energy of one chain's position. +inf forbids a position.
        values: The values that each element of the array `x` can take. If this is a dict, `x` is
            a dict of arrays with the same names, and each has its own values.
        params: Passed to `energy`. Its numeric leaves are traced, so new values do not recompile.
        scan: "systematic" updates the variables, and the elements within each, in order. "random"
            permutes both, independently for every chain and sweep.

    Returns:
        A kernel for `js.sample`, whose position is `x`.

    Raises:
        TypeError: If `energy` does not take two arguments.
        ValueError: If `values` is not a non-empty vector of distinct values, or `scan` is unknown.

    Examples:
        >>> def energy(spins, coupling):
        ...     return -coupling * spins[1:] @ spins[:-1]
        >>> kernel = js.gibbs_from_energy(energy, [-1, 1], params=0.5)
        >>> js.sample(key, kernel, [1, 1, 1], num_draws=10).draws.shape
        (4, 10, 3)
    """
    check_callable(energy, "energy", ("x", "params"))
    conditional = partition_function(energy).wrap_with_adapter(_evaluate_conditional)
    if not isinstance(values, Mapping):
        return gibbs({UNNAMED_VARIABLE: enumeration(conditional, values, scan=scan)}, params)
    blocks = {name: enumeration(conditional, values[name], scan=scan) for name in values}
    return gibbs(blocks, params, scan=scan)


def _evaluate_conditional(joint: Callable[..., Any], value: Any, rest: Rest, params: Any) -> Array:
    (name,) = rest.excluded_names
    position = value if name == UNNAMED_VARIABLE else {**rest, name: value}
    return as_scalar(joint(position, params), "The joint density or energy")


def _negate_result(function: Callable[..., Array], *arguments: Any) -> Array:
    return -function(*arguments)
