"""Gibbs and rejection sampling in JAX."""

from jaxsample import diagnostics, random, rejection
from jaxsample.checking.checker import check_blocks
from jaxsample.core.errors import SamplingError
from jaxsample.core.pytree import pytree_dataclass, static
from jaxsample.core.sharding import to_host
from jaxsample.diagnostics.streaming import streaming
from jaxsample.distributions.gaussian import Gaussian
from jaxsample.distributions.uniform import Uniform
from jaxsample.gibbs_sampling.blocks.collapsed_gibbs import site_by_site
from jaxsample.gibbs_sampling.blocks.enumeration import enumeration
from jaxsample.gibbs_sampling.blocks.gibbs_with_gradients import gibbs_with_gradients
from jaxsample.gibbs_sampling.blocks.kernel_block import sweep
from jaxsample.gibbs_sampling.blocks.log_concave import log_concave
from jaxsample.gibbs_sampling.blocks.metropolis import metropolis
from jaxsample.gibbs_sampling.blocks.slice_sampling import slice
from jaxsample.gibbs_sampling.blocks.user_block import transition
from jaxsample.gibbs_sampling.factory import gibbs
from jaxsample.gibbs_sampling.joint import gibbs_from_density, gibbs_from_energy
from jaxsample.interop.blackjax import from_blackjax
from jaxsample.kernel import Kernel
from jaxsample.learning.contrastive import contrastive_divergence
from jaxsample.learning.expectation import expectation
from jaxsample.learning.training import fit
from jaxsample.models.exact import exact
from jaxsample.models.gaussian_field import GaussianField
from jaxsample.models.ising.model import Ising
from jaxsample.models.mrf import MRF
from jaxsample.models.potts import Potts
from jaxsample.models.rbm import RBM
from jaxsample.random.streams import Stream
from jaxsample.sampling.checkpoint.loading import load_run
from jaxsample.sampling.checkpoint.storage import CheckpointError
from jaxsample.sampling.chunked_execution import Interrupted
from jaxsample.sampling.run import Run
from jaxsample.sampling.sample import sample
from jaxsample.sampling.start import State, per_chain
from jaxsample.temperature.anneal import anneal
from jaxsample.temperature.log_partition import log_partition
from jaxsample.temperature.tempering import tempering

__all__ = [
    "MRF",
    "RBM",
    "CheckpointError",
    "Gaussian",
    "GaussianField",
    "Interrupted",
    "Ising",
    "Kernel",
    "Potts",
    "Run",
    "SamplingError",
    "State",
    "Stream",
    "Uniform",
    "anneal",
    "check_blocks",
    "contrastive_divergence",
    "diagnostics",
    "enumeration",
    "exact",
    "expectation",
    "fit",
    "from_blackjax",
    "gibbs",
    "gibbs_from_density",
    "gibbs_from_energy",
    "gibbs_with_gradients",
    "load_run",
    "log_concave",
    "log_partition",
    "metropolis",
    "per_chain",
    "pytree_dataclass",
    "random",
    "rejection",
    "sample",
    "site_by_site",
    "slice",
    "static",
    "streaming",
    "sweep",
    "tempering",
    "to_host",
    "transition",
]
