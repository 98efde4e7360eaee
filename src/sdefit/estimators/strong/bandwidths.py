"""Choosing a density estimate's hyperparameters by held-out log-likelihood."""

import itertools

import numpy as np

from sdefit.compute.arrays import Array, evenly
from sdefit.compute.parallel import map_blocks
from sdefit.estimators.strong.frame import Clouds
from sdefit.estimators.strong.options import StrongOptions
from sdefit.estimators.strong.smoothing import Bandwidths, TimeWeights, kernel_centres, smooth

_SHARES = (1.0, 0.8, 0.63, 0.5, 0.4, 0.32, 0.25, 0.2, 0.16, 0.125, 0.1)  # of a cloud's width, widest first
_TIME_RIDGES = (1.0, 0.1, 0.01, 0.001)
_SNAPSHOTS, _HELD_OUT = 24, 200  # for the bandwidth: how many snapshots, and individuals from each
_EXPERIMENTS, _LEFT_OUT = 4, 1600  # for the time kernel: how many experiments, and individuals in all


def choose_bandwidths(experiments: list[Clouds], options: StrongOptions) -> Bandwidths:
    """One set for all the experiments, with whatever `options` pins."""
    bandwidth = float(options.bandwidth or _choose_in_space(experiments))
    if options.time_bandwidth and options.time_ridge:
        return Bandwidths(bandwidth, float(options.time_bandwidth), float(options.time_ridge))
    step = max(float(np.median(np.diff(clouds.times))) for clouds in experiments)
    span = max(float(np.ptp(clouds.times)) for clouds in experiments)
    widths = (
        [options.time_bandwidth] if options.time_bandwidth else np.geomspace(span, 1.5 * step, 8).tolist()
    )
    ridges = [options.time_ridge] if options.time_ridge else _TIME_RIDGES
    candidates = [Bandwidths(bandwidth, float(w), float(r)) for w, r in itertools.product(widths, ridges)]
    chosen = evenly(experiments, _EXPERIMENTS)
    scores = map_blocks(lambda clouds: _left_out_scores(clouds, candidates, _LEFT_OUT // len(chosen)), chosen)
    return candidates[_first_among_best(np.hstack(list(scores)))]


def _choose_in_space(experiments: list[Clouds]) -> float:
    """Each snapshot is judged alone: its held-out individuals may be in the next one too."""
    moving = experiments[0].moving
    unit = 1.0 if moving else float(np.exp(np.mean([np.log(clouds.widths).mean() for clouds in experiments])))
    widths = [unit * share for share in _SHARES]

    def scores(shape: Array) -> Array:
        held, rest = np.split(np.random.default_rng(0).permutation(shape), [min(len(shape) // 4, _HELD_OUT)])
        if moving:  # the frame must not have seen them either
            mean, root = (
                rest.mean(0),
                np.linalg.cholesky(np.cov(rest.T, ddof=0) + 1e-9 * np.eye(rest.shape[1])),
            )
            held, rest = (np.linalg.solve(root, (part - mean).T).T for part in (held, rest))
        return _log(np.array([smooth(kernel_centres(rest, h, moving=moving), h, held)[:, 0] for h in widths]))

    shapes = evenly([shape for clouds in experiments for shape in clouds.shapes], _SNAPSHOTS)
    return widths[_first_among_best(np.hstack(list(map_blocks(scores, shapes))))]


def _left_out_scores(clouds: Clouds, candidates: list[Bandwidths], count: int) -> Array:
    """Log-likelihoods (candidates, count) of individuals, each with its whole snapshot left out."""
    rng, h = np.random.default_rng(0), candidates[0].bandwidth
    rows = 1 + np.arange(count) * (len(clouds.times) - 2) // count
    held = np.array([clouds.shapes[row][rng.integers(len(clouds.shapes[row]))] for row in rows])
    each = np.array(
        [smooth(kernel_centres(s, h, moving=clouds.moving), h, held)[:, 0] for s in clouds.shapes]
    )
    weights = (TimeWeights(clouds, c.time_bandwidth, c.time_ridge).left_out() for c in candidates)
    return _log(np.array([(w[:, rows] * each).sum(0) for w in weights]))


def _log(densities: Array) -> Array:
    """With a floor, since an estimate can be negative, and one outlier must not decide."""
    return np.asarray(np.log(np.maximum(densities, 1e-3 * np.median(densities.max(0)) + 1e-300)))


def _first_among_best(scores: Array) -> int:
    """The first row whose mean is within a standard error of the best. The smoothest come first."""
    shortfall = scores[scores.mean(1).argmax()] - scores
    return int(np.argmax(shortfall.mean(1) <= shortfall.std(1) / np.sqrt(scores.shape[1]) + 1e-9))
