"""The base of the blocks whose conditional distribution is given as a log density."""

import abc
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.flatten_util import ravel_pytree
from jax.typing import ArrayLike

from jaxsample.core.errors import check_condition
from jaxsample.core.partition import PartitionedPyTree, partition_function, partition_tree
from jaxsample.core.pytree import PyTree, format_tree, option, pytree_dataclass
from jaxsample.core.validation import as_floats, as_scalar, check_callable
from jaxsample.gibbs_sampling.blocks.base import Block, BlockInput, BlockOutput, check_magnitude
from jaxsample.gibbs_sampling.blocks.conditional_density import (
    IMPROPER_DENSITY_MESSAGE,
    ConditionalDensity,
)
from jaxsample.numerics.supports import Interval, as_interval
from jaxsample.random.streams import Stream, make_stream
from jaxsample.tracing.faults.rounding_error import require_small_rounding_error
from jaxsample.tracing.partial_evaluation import partially_evaluate

type LogDensity = Callable[[Any, Mapping[str, Any], Any], ArrayLike]
type Support = str | Sequence[Any] | Mapping[str, Any] | Callable[..., Any]

# The rounding error allowed between two evaluations of the log density of one element.
_ABSOLUTE_TOLERANCE, _RELATIVE_TOLERANCE = 1e-2, 1e-5
# A value has diverged if its magnitude exceeds the largest float to this power.
_DIVERGENCE_EXPONENT = 7 / 8


class TransitionResult(NamedTuple):
    """The result of one Markov transition under a `ConditionalDensity`."""

    position: Array
    log_density: Array
    """The log density at `position`, as evaluated during the transition."""
    tuning: PyTree = None


type UnivariateTransition = Callable[[Stream, ConditionalDensity, Array, PyTree], TransitionResult]


@pytree_dataclass
class DensityBlock(Block):
    """A block that targets `log_density(value, rest, params)`, reevaluated at every update."""

    log_density: PartitionedPyTree
    support: PartitionedPyTree
    """A function of `(rest, params)`."""
    elementwise: bool = option("elementwise")

    has_burn_in = True

    @abc.abstractmethod
    def apply_transition(
        self, stream: Stream, density: ConditionalDensity, position: Array, tuning: PyTree
    ) -> TransitionResult:
        """Apply one transition to `position`, which is the value after `flatten_value`."""

    def freeze_tuning(self, previous: PyTree, adapted: PyTree) -> PyTree:
        """Return the tuning state to keep after an update outside burn-in."""
        return previous

    def update(self, inputs: BlockInput) -> BlockOutput:
        position, unflatten = flatten_value(inputs.value)
        log_density, support = self._bind_log_density(inputs), self._evaluate_support(inputs)
        check_condition(support.contains(position), self._get_support_message(), position)
        max_magnitude = float(jnp.finfo(position.dtype).max) ** _DIVERGENCE_EXPONENT
        check_condition(jnp.abs(position) < max_magnitude, IMPROPER_DENSITY_MESSAGE, position)
        inputs.call_with_checks(self.log_density, lambda: log_density(position))

        density = ConditionalDensity(
            partially_evaluate(log_density, position), support, inputs.is_burn_in
        )
        result = self.apply_transition(make_stream(inputs.key), density, position, inputs.tuning)
        if self.elementwise and position.size > 1:
            _check_independence(density, result)
        if inputs.is_burn_in:
            return BlockOutput(unflatten(result.position), result.tuning)
        check_magnitude(result.log_density, "log density")
        check_condition(
            ~density.has_boundary_singularity(result.position),
            "its density has mass closer to a bound of its support than floats can represent. "
            "Sample the log or the logit of the variable instead.",
        )
        tuning = self.freeze_tuning(inputs.tuning, result.tuning)
        return BlockOutput(unflatten(result.position), tuning)

    def check_final_value(self, inputs: BlockInput) -> None:
        position = flatten_value(inputs.value)[0]
        log_density = partially_evaluate(self._bind_log_density(inputs), position)
        require_small_rounding_error(log_density, position, "log density")

    def _bind_log_density(self, inputs: BlockInput) -> Callable[[Array], Array]:
        """Return the log density as a function of the flattened value alone."""
        unflatten = flatten_value(inputs.value)[1]

        def compute_log_density(position: Array) -> Array:
            result = self.log_density(unflatten(position), inputs.rest, inputs.params)
            return self._validate_result_shape(result, position).astype(position.dtype)

        return compute_log_density

    def _validate_result_shape(self, result: Any, position: Array) -> Array:
        result = as_floats(result, "log_density")
        if not self.elementwise and result.shape == position.shape and result.size > 1:
            raise ValueError(
                f"log_density must return a scalar, but returned shape {result.shape}. Sum it, or "
                "pass elementwise=True if the elements are independent given rest."
            )
        if not self.elementwise or position.shape == ():
            return as_scalar(result, "log_density")
        if result.shape != position.shape:
            raise ValueError(
                "With elementwise=True, log_density must return one value for each element, "
                f"shape {position.shape}, but returned shape {result.shape}."
            )
        return result

    def _evaluate_support(self, inputs: BlockInput) -> Interval:
        """Return the support, with bounds that broadcast to the flattened value."""
        support, value = self.support(inputs.rest, inputs.params), inputs.value
        if not isinstance(support, Mapping):
            pairs = [(as_interval(support), leaf) for leaf in jax.tree.leaves(value)]
        else:
            names = inputs.rest.excluded_names
            if not set(support) <= set(names):
                raise ValueError(
                    f"support has the keys {list(support)}, but the block's variables are "
                    f"{list(names)}."
                )
            pairs = [
                (as_interval(support.get(name, "real")), leaf)
                for name, variable in zip(names, value if len(names) > 1 else [value], strict=True)
                for leaf in jax.tree.leaves(variable)
            ]
        for interval, leaf in pairs:
            if jnp.broadcast_shapes(leaf.shape, *map(jnp.shape, interval)) != leaf.shape:
                raise ValueError(
                    f"The bounds of support must broadcast to the value, {format_tree(leaf)}, but "
                    f"are {format_tree(interval)}."
                )
        if isinstance(value, jax.Array):
            return pairs[0][0]
        bounds = [[jnp.broadcast_to(x, leaf.shape) for x in interval] for interval, leaf in pairs]
        return Interval(*(ravel_pytree(side)[0] for side in zip(*bounds, strict=True)))

    def _get_support_message(self) -> str:
        if self.support.value[0] is _get_constant_support:
            return "its value {value} is outside its support. Start strictly inside the support."
        return (
            "its value {value} is outside its support, which depends on other variables. Start "
            "inside the support, and prevent their blocks from moving a bound past this value: "
            "restrict their supports too, or return -inf from their log density."
        )


def make_density_fields(
    log_density: LogDensity, support: Support
) -> tuple[PartitionedPyTree, PartitionedPyTree]:
    """Validate `log_density` and `support`, and return them as the fields of a `DensityBlock`."""
    check_callable(log_density, "log_density", ("value", "rest", "params"))
    if callable(support):
        check_callable(support, "support", ("rest", "params"))
        return partition_function(log_density), partition_function(support)

    def validate_support(support: Any) -> Any:
        interval = as_interval(support)
        # A string is static, so the transformation is selected at trace time.
        return support if isinstance(support, str) else interval

    if isinstance(support, Mapping):
        constant = {name: validate_support(entry) for name, entry in support.items()}
    else:
        constant = validate_support(support)
    return partition_function(log_density), partition_tree((_get_constant_support, (constant,), {}))


def flatten_value(value: PyTree) -> tuple[Array, Callable[[Array], PyTree]]:
    """Return `value` as one float array, and the inverse function. An array keeps its shape."""
    value = jax.tree.map(lambda leaf: as_floats(leaf, "The block's value"), value)
    return (value, lambda x: x) if isinstance(value, jax.Array) else ravel_pytree(value)


def update_elements(
    transition: UnivariateTransition,
    elementwise: bool,
    stream: Stream,
    density: ConditionalDensity,
    position: Array,
    tuning: PyTree,
) -> TransitionResult:
    """Apply a univariate transition to all elements: in parallel if `elementwise`, else in turn."""
    if elementwise or position.shape == ():
        return transition(stream, density, position, tuning)

    def update_element(carry: tuple[Array, Array], entry: Any) -> tuple[Any, PyTree]:
        (elements, _), (index, support, element_tuning) = carry, entry
        mask = jnp.arange(position.size) == index

        def compute_log_density(x: Array) -> Array:
            return density.log_density(jnp.where(mask, x, elements).reshape(position.shape))

        if all(jnp.ndim(bound) == 0 for bound in density.support):
            support = density.support
        element_density = density._replace(log_density=compute_log_density, support=support)
        result = transition(stream.fold_in(index), element_density, elements[index], element_tuning)
        return (jnp.where(mask, result.position, elements), result.log_density), result.tuning

    supports, tunings = jax.tree.map(
        lambda x: jnp.broadcast_to(x, position.shape).ravel(), (density.support, tuning)
    )
    carry = position.ravel(), jnp.zeros((), position.dtype)
    entries = jnp.arange(position.size), supports, tunings
    (elements, log_density), tunings = lax.scan(update_element, carry, entries)
    return TransitionResult(
        elements.reshape(position.shape),
        log_density,
        jax.tree.map(lambda x: x.reshape(position.shape), tunings),
    )


def _get_constant_support(support: Any, rest: Any, params: Any) -> Any:
    return support


def _check_independence(density: ConditionalDensity, result: TransitionResult) -> None:
    # The transition evaluated each element while the other elements had different values.
    difference = jnp.abs(density.evaluate_proposal(result.position) - result.log_density)
    check_condition(
        difference <= _ABSOLUTE_TOLERANCE + _RELATIVE_TOLERANCE * jnp.abs(result.log_density),
        "its elements are not independent, as elementwise=True declares: updating the other "
        "elements changed the log density of one by {value}. Sum the log density, and pass "
        "elementwise=False.",
        difference,
    )
