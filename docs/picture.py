"""Draw the README's picture: python docs/picture.py"""

from pathlib import Path

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
from matplotlib.colors import ListedColormap

import jaxsample as js

BLUE, LIGHT_BLUE, ORANGE, GRAY = "#1f5fa8", "#e8f0f9", "#d9600f", "#b4b9c0"


def plot_gibbs_path(key, axes):
    gaussian = js.Gaussian.from_covariance([0, 0], [[1, 0.85], [0.85, 1]])
    start = [-2.8, 2.6]
    draws = js.sample(key, gaussian.gibbs(), start, num_chains=1, num_draws=16).draws[0]
    grid = np.stack(np.meshgrid(*[np.linspace(-3.2, 3.2, 200)] * 2), axis=-1)
    density = np.exp(gaussian.log_prob(grid))
    axes.contourf(*grid.T, density.T, density.max() * np.linspace(0.02, 1, 7), cmap="Blues")
    # A sweep moves x and then y.
    path = np.vstack([start, draws]).T
    axes.plot(*path, "o-", drawstyle="steps-post", color=ORANGE, markersize=4, linewidth=1.3)
    axes.annotate("start", start, (0, 6), textcoords="offset points", color=ORANGE)
    axes.set_title("Gibbs: one coordinate at a time")


def ring_log_target(x):
    return -((jnp.linalg.norm(x) - 2) ** 2) / 0.2


def plot_proposals(key, axes):
    result = js.rejection.masked(key, ring_log_target, js.Uniform(-3, [3, 3]), np.log(36), 1500)
    axes.scatter(*result.proposals[~result.mask].T, s=5, color=GRAY, linewidths=0)
    axes.scatter(*result.accepted().T, s=11, color=BLUE, linewidths=0)
    axes.set(xlim=(-3, 3), ylim=(-3, 3))
    axes.set_title(f"Rejection: {result.acceptance_rate:.0%} accepted")


def plot_lattices(key, panels):
    betas = np.array([0.3, 0.4, 0.44, 0.5])
    kernel = js.Ising.lattice((64, 64)).gibbs(beta=betas)
    run = js.sample(key, kernel, np.ones((64, 64), int), num_draws=1, burn_in=5000)
    for axes, beta, spins in zip(panels, betas, run.draws[:, 0], strict=True):
        axes.imshow(spins, cmap=ListedColormap([BLUE, LIGHT_BLUE]), interpolation="nearest")
        axes.text(3, 3, f"β = {beta:.2f}", va="top", size=11, bbox={"color": "white", "pad": 2})


plt.rcParams.update({"font.size": 12, "axes.titlesize": 13, "axes.edgecolor": GRAY})
figure = plt.figure(figsize=(10, 3.6), dpi=160)
left, middle, right = (figure.add_axes((x, 0.02, 0.313, 0.87)) for x in (0.008, 0.343, 0.678))
lattice_axes = [right.inset_axes((x, y, 0.49, 0.49)) for y in (0.51, 0) for x in (0, 0.51)]
right.set(title="Ising: across the transition", frame_on=False)
for axes in (left, middle, right, *lattice_axes):
    axes.set(xticks=[], yticks=[])

keys = jax.random.split(jax.random.key(0), 3)
plot_gibbs_path(keys[0], left)
plot_proposals(keys[1], middle)
plot_lattices(keys[2], lattice_axes)

figure.savefig(Path(__file__).with_suffix(".png"))
