"""Breeding controls, for an objective with many local optima. Their values are shares of the bounds."""

from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike

from sdefit.compute.arrays import Array
from sdefit.compute.progress import announce

_ROUNDS, _OFFSPRING, _PARENTS = 10, 40, 6


def evolve(
    judge: Callable[[Array], tuple[Array, Array]], shape: tuple[int, int], rng: np.random.Generator
) -> tuple[Array, Array]:
    """The most informative control whose danger is not above zero, and the safest.

    `judge` gives the information (C,) and the danger (C,) of controls (C, *shape).
    """
    population = _founders(shape, rng)
    gains, dangers = judge(population)
    for done in range(_ROUNDS):
        announce("searching for an informative control", done / _ROUNDS)
        parents = population[np.lexsort([-gains, np.maximum(dangers, 0)])[:_PARENTS]]
        children = np.array([_child(parents, rng) for _ in range(_OFFSPRING)])
        population = np.concatenate([population, children])
        gains, dangers = np.hstack([[gains, dangers], judge(children)])
    return population[np.lexsort([-gains, np.maximum(dangers, 0)])[0]], population[dangers.argmin()]


def _founders(shape: tuple[int, int], rng: np.random.Generator) -> Array:
    """Constants, and square waves from the slowest to the fastest, of all heights."""
    pieces, count = shape[0], 2 * _OFFSPRING
    levels = np.linspace(0, 1, 9)[:, None, None] * np.ones(shape)
    rates = np.pi * np.exp(rng.uniform(-np.log(pieces), 0, (count, 1, shape[1])))
    waves = np.sign(np.cos(rates * np.arange(pieces)[:, None] + rng.uniform(0, 2 * np.pi, rates.shape)))
    heights = np.minimum(rng.uniform(0, 1, rates.shape), 0.5)
    return np.concatenate([levels, rng.uniform(heights, 1 - heights) + heights * waves])


def _child(parents: Array, rng: np.random.Generator) -> Array:
    """One of `parents`, with a stretch or two replaced, moved or scaled."""
    child, pieces = rng.choice(parents).copy(), parents.shape[1]
    for _ in range(rng.integers(1, 3)):
        length = round(pieces ** rng.random())
        first = rng.integers(1 - length, pieces)
        stretch = slice(max(first, 0), first + length), rng.integers(parents.shape[2])
        options: list[ArrayLike] = [
            rng.integers(2),
            rng.random(),
            rng.choice(parents)[stretch],
            np.roll(child, rng.choice([-1, 1]) * (1 + pieces // 40), axis=0)[stretch],
            0.5 + (child[stretch] - 0.5) * rng.uniform(0.5, 1.5) + rng.normal(0, 0.05),
        ]
        child[stretch] = np.clip(options[rng.integers(len(options))], 0, 1)
    return np.asarray(child)
