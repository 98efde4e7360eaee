"""The filter's recursions along a record, compiled by Numba. They see plain matrices, never a model.

There are K nodes in time and n states, with the nodes on the first axis. A node's readings are taken one at
a time, so any may be missing. Meanwhile the n sensors stand behind the n states in one joint vector, so
that their errors may be correlated.
"""

import math
from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba
import numpy as np

from sdefit.compute.arrays import Array

Function = TypeVar("Function", bound=Callable[..., Any])
DRIFT, DIFFUSION, SENSOR = range(3)

_ROUNDING = 1e-14  # of a state's variance: the least noise in a step, so that no variance is zero


def _compiled(function: Function) -> Function:
    return cast(Function, numba.njit(cache=True, nogil=True, error_model="numpy")(function))


def _inlined(function: Function) -> Function:
    # Without reference counts, which would take most of the time; the arrays belong to the caller.
    options: dict[str, Any] = {"_nrt": False, "forceinline": True, "error_model": "numpy"}
    return cast(Function, numba.njit(**options)(function))


@_inlined
def _multiply(left: Array, right: Array, out: Array) -> None:
    for i in range(left.shape[0]):
        for j in range(right.shape[1]):
            total = 0.0
            for k in range(left.shape[1]):
                total += left[i, k] * right[k, j]
            out[i, j] = total


@_inlined
def _propagate(flow: Array, covariance: Array, noise: Array, out: Array, work: Array) -> None:
    """`out = flow @ covariance @ flow.T + noise`, where `out` may be either of the last two."""
    _multiply(flow, covariance, work)
    for i in range(len(flow)):
        for j in range(i + 1):
            total = noise[i, j]
            for k in range(len(flow)):
                total += work[i, k] * flow[j, k]
            out[i, j] = out[j, i] = total


@_inlined
def _double(flow: Array, reach: Array, noise: Array, work: Array, more: Array) -> None:
    """Turn the matrices of one step into those of two."""
    _propagate(flow, noise, noise, noise, work)
    _multiply(flow, reach, work)
    _multiply(flow, flow, more)
    for i in range(len(flow)):
        for j in range(len(flow)):
            reach[i, j] += work[i, j]
            flow[i, j] = more[i, j]


@_inlined
def _discretise(
    h: float, slope: Array, a: Array, scale: Array, flow: Array, reach: Array, noise: Array, work: Array
) -> None:
    """`exp(J h)`, its integral, and the noise of a linear SDE over `h`, by a series and then doubling."""
    n, norm, doublings = len(slope), 0.0, 0
    for i in range(n):
        row = 0.0
        for j in range(n):
            row += abs(slope[i, j]) * scale[j]
            reach[i, j], noise[i, j] = i == j, a[i, j]
        norm = max(norm, h * row / scale[i])
    while norm > 0.125 and doublings < 60:
        h, norm, doublings = h / 2, norm / 2, doublings + 1
    order, bound = 2, norm * norm
    while bound > 1e-9 and order < 9:
        order, bound = order + 1, 2 * bound * norm / (order + 1)
    first, second = work[0], work[1]
    for term in range(order + 1, 1, -1):
        _multiply(slope, reach, first)
        _multiply(slope, noise, second)
        share = h / term
        for i in range(n):
            for j in range(n):
                reach[i, j] = (i == j) + share * first[i, j]
                noise[i, j] = a[i, j] + share * (second[i, j] + second[j, i])
    _multiply(slope, reach, first)
    for i in range(n):
        for j in range(n):
            flow[i, j] = (i == j) + h * first[i, j]
            reach[i, j] *= h
            noise[i, j] *= h
        noise[i, i] += _ROUNDING * scale[i] ** 2
    for _ in range(doublings):
        _double(flow, reach, noise, first, second)


@_inlined
def _rounded(innovation: float, variance: float, step: float) -> tuple[float, float, float]:
    """A reading that was rounded to `step`: the Gaussian one with the same effect, and its log density."""
    deviation = math.sqrt(variance)
    near, far = (abs(innovation) - step / 2) / deviation, (abs(innovation) + step / 2) / deviation
    if step <= deviation or near > 20:  # the interval is narrow, or so far off that its width is nothing
        variance += step * step / 12
        return innovation, variance, -(innovation**2 / variance + math.log(2 * math.pi * variance)) / 2
    chance = (math.erfc(near / math.sqrt(2)) - math.erfc(far / math.sqrt(2))) / 2
    at_near = math.exp(-near * near / 2) / math.sqrt(2 * math.pi) / chance
    at_far = math.exp(-far * far / 2) / math.sqrt(2 * math.pi) / chance
    shrinkage = max((at_near - at_far) ** 2 + far * at_far - near * at_near, 1e-9)
    shift = math.copysign((at_near - at_far) * deviation, innovation)
    return shift / shrinkage, variance / shrinkage, math.log(chance / step)


@_inlined
def _proportional(
    innovation: float, variance: float, steady: float, mean: float, prior: float, share: float
) -> tuple[float, float]:
    """The update for an error with the variance `steady + share · x²`, where `x` has the variance `prior`.

    The posterior is skewed, so its moments are found on a grid. They are given as the innovation that moves
    the mean as far, and as a multiple of the Gaussian update's shrinkage of the variance.
    """
    centre, width = 0.0, min(prior, (mean + innovation) ** 2 + mean**2)  # the reading bounds a diffuse prior
    steady += 1e-6 * share * width
    for _ in range(2):  # Gaussian updates with the error's variance at the last estimate place the grid
        gain = prior / (prior + steady + share * ((mean + centre) ** 2 + width))
        centre, width = gain * innovation, (1 - gain) * prior
    total = first = second = 0.0
    for node in range(-6, 7):
        offset = 0.8 * node * math.sqrt(width)
        move = centre + offset
        noise = steady + share * (mean + move) ** 2
        weight = math.exp(-(move**2 / prior + (innovation - move) ** 2 / noise) / 2) / math.sqrt(noise)
        total, first, second = total + weight, first + weight * offset, second + weight * offset**2
    if total > 1e-200:
        centre, width = centre + first / total, second / total - (first / total) ** 2
    return centre * variance / prior, (prior - width) * variance / prior**2


@_inlined
def _condition(joint: Array, i: int, last: int, cross: Array, variance: float, shrinkage: float) -> None:
    """Condition on the sum of entries `i` and `last`, whose covariance with each entry is `cross`.

    This is Joseph's form: `left` would be zero but for rounding, which swamps a fine sensor's variance.
    """
    for p in range(last):
        gain = cross[p] / variance
        left = (joint[p, i] - gain * cross[i]) + (joint[p, last] - gain * cross[last])
        for q in range(p + 1):
            after = (joint[p, q] - gain * cross[q]) - left * (cross[q] / variance)
            joint[p, q] = joint[q, p] = after + (1 - shrinkage) * gain * cross[q]
        joint[p, p] = max(joint[p, p], 0.0)


@_compiled
def forward(
    durations: Array,
    readings: Array,
    linear: tuple[Array, Array, Array, Array],
    sensor: tuple[Array, Array, Array],
    prior: tuple[Array, Array],
    scale: Array,
    gate: float,
    means: Array,
    covariances: Array,
    flows: Array,
    gains: Array,
    innovations: Array,
) -> None:
    """The Kalman filter for `dX = (drift + slope (X − centre)) dt + √diffusion dW` on each step.

    A duration of zero starts a path from `prior`. A reading more than `gate` standard deviations off counts
    as one that is just noisy enough to be within them.

    The last five arguments are filled in: `means` (3, K, n) and `covariances` (3, K, n, n) halfway through
    the step, before its readings and after them; `flows` (2, K, n, n), the step's transition matrix and its
    integral; `gains` (K, n, 2n) on the states and the other readings; and `innovations` (3, K, n), each with
    its variance and its log density.
    """
    centre, drift, slope, diffusion = linear
    additive, proportional, resolution = sensor
    count, n = readings.shape
    mean, cross, joint = np.zeros(2 * n), np.zeros(2 * n), np.zeros((2 * n, 2 * n))
    noise, work, speed = np.zeros((n, n)), np.zeros((2, n, n)), np.zeros(n)
    for k in range(count):
        flow, reach, known = flows[0, k], flows[1, k], durations[k] > 0
        if known:
            _discretise(durations[k] / 2, slope[k], diffusion[k], scale, flow, reach, noise, work)
            for i in range(n):
                speed[i] = drift[k, i]
                for j in range(n):
                    speed[i] += slope[k, i, j] * (mean[j] - centre[k, j])
            for stage in range(2):
                if stage:
                    _double(flow, reach, noise, work[0], work[1])
                _propagate(flow, covariances[2, k - 1], noise, covariances[stage, k], work[0])
                for i in range(n):
                    means[stage, k, i] = mean[i]
                    for j in range(n):
                        means[stage, k, i] += reach[i, j] * speed[j]
                    # An unstable drift forgets the state over a long gap, and would overflow.
                    known &= covariances[stage, k, i, i] < 1e10 * scale[i] ** 2 + 1e6 * prior[1][i, i]
        for i in range(n):
            for j in range(n):
                if not known:
                    flow[i, j] = reach[i, j] = 0.0
                    means[0, k, i] = means[1, k, i] = prior[0][i]
                    # A state that was forgotten may be anywhere, however well its start was known.
                    more = (1.0 if durations[k] > 0 else _ROUNDING) * (scale[i] ** 2 + prior[1][i, i])
                    covariances[0, k, i, j] = covariances[1, k, i, j] = prior[1][i, j] + (i == j) * more
                joint[i, j], joint[n + i, n + j] = covariances[1, k, i, j], additive[i, j]
                joint[n + i, j] = joint[j, n + i] = 0.0
            mean[i], mean[n + i] = means[1, k, i], 0.0
        for i in range(n - 1, -1, -1):
            if math.isnan(readings[k, i]):
                continue
            last, growing = n + i, proportional[i] * (mean[i] ** 2 + joint[i, i])
            for p in range(last + 1):
                cross[p] = joint[p, i] + joint[p, last]
            whole, miss = cross[i] + cross[last] + growing, readings[k, i] - mean[i] - mean[last]
            innovation, variance, density = _rounded(
                miss, max(whole, _ROUNDING * scale[i] ** 2), resolution[i]
            )
            innovations[0, k, i], innovations[1, k, i], innovations[2, k, i] = innovation, variance, density
            variance, shift, shrinkage = max(variance, (innovation / gate) ** 2), innovation, 1.0
            steady = joint[last, last] + (variance - whole)
            cross[last] += growing + (variance - whole)
            if proportional[i] > 0 and joint[i, i] > 0:
                shift, shrinkage = _proportional(
                    shift, variance, steady, mean[i], joint[i, i], proportional[i]
                )
            for p in range(last):
                mean[p] += cross[p] / variance * shift
                gains[k, i, p] = (cross[p] + (cross[p - n] if p >= n else 0.0)) / variance
            _condition(joint, i, last, cross, variance, shrinkage)
        for i in range(n):
            means[2, k, i] = mean[i]
            for j in range(i + 1):
                covariances[2, k, i, j] = covariances[2, k, j, i] = joint[i, j]


@_compiled
def backward(gains: Array, means: Array, covariances: Array) -> None:
    """The Rauch-Tung-Striebel smoother, in place on the last of the three moments from `forward`."""
    count, n, _ = gains.shape
    change, work = np.zeros((n, n)), np.zeros((n, n))
    for k in range(count - 1, -1, -1):
        for i in range(n):
            for j in range(n):
                means[2, k, i] += gains[k, i, j] * (means[2, k + 1, j] - means[1, k + 1, j])
                change[i, j] = covariances[2, k + 1, i, j] - covariances[1, k + 1, i, j]
        _propagate(gains[k], change, covariances[2, k], covariances[2, k], work)
        for i in range(n):  # rounding takes an exact sensor's zero to either side
            covariances[2, k, i, i] = max(covariances[2, k, i, i], 0.0)


@_inlined
def _add(out: Array, weight: float, values: Array) -> None:
    for c in range(len(values)):
        out[c] += weight * values[c]


@_inlined
def _combine(out: Array, weights: Array, rows: Array) -> None:
    for c in range(len(out)):
        out[c] = weights[0] * rows[0, c]
    for j in range(1, len(weights)):
        weight = weights[j]
        for c in range(len(out)):
            out[c] += weight * rows[j, c]


@_compiled
def tangent(
    durations: Array,
    flows: tuple[Array, Array],
    gains: Array,
    innovations: tuple[Array, Array],
    features: Array,
    places: Array,
    shares: Array,
    d_mean: Array,
    d_joint: Array,
    mean_rows: Array,
    variance_rows: Array,
) -> None:
    """Pass features through the filter: the derivatives of each reading's forecast in C weights.

    A row `(part, i, j, column, feature, count)` of `places` says that `count` weights from `column` on
    multiply the `features` (K, F) from `feature` on, and add their `shares` to entry (i, j) of the drift,
    the diffusion or the sensors' covariance. Only the last V weights move variances. `d_mean` (2n, C) and
    `d_joint` (2n, 2n, V) carry over between calls. The derivatives of each reading's mean and variance go
    to the first C columns of `mean_rows` (n, K, ·) and the first V of `variance_rows`.
    """
    count, n, _ = gains.shape
    columns, varying = d_mean.shape[1], d_joint.shape[2]
    work = np.zeros((n, n, varying))
    for k in range(count):
        flow, reach = flows[0][k], flows[1][k]
        for i in range(n):
            _combine(d_mean[n + i], flow[i], d_mean)
            for j in range(n):
                _combine(work[j, i], flow[j], d_joint[i])
        for i in range(n):
            for j in range(n):
                _combine(d_joint[i, j], flow[j], work[i])
        for place in range(len(places)):
            part, i, j, column, feature, size = places[place]
            values, offset = features[k, feature : feature + size], column - (columns - varying)
            for p in range(n if part != SENSOR and durations[k] > 0 else 0):
                if part == DRIFT:
                    _add(d_mean[n + p, column:], shares[place] * reach[p, i], values)
                for q in range(n if part == DIFFUSION else 0):
                    weight = shares[place] * reach[p, i] * reach[q, j] / durations[k]
                    _add(d_joint[p, q, offset:], weight, values)
        for i in range(n):
            for c in range(columns):
                d_mean[i, c] = d_mean[n + i, c]
            for j in range(n):
                for c in range(varying):
                    d_joint[n + i, j, c] = d_joint[n + i, n + j, c] = d_joint[i, j, c]
        for place in range(len(places)):
            part, i, j, column, feature, size = places[place]
            if part == SENSOR:
                d_joint[n + i, n + j, column - (columns - varying)] += shares[place] * features[k, feature]
        for i in range(n - 1, -1, -1):
            last, gain, pull = n + i, gains[k, i], innovations[0][k, i] / innovations[1][k, i]
            d_reading, d_variance = mean_rows[i, k, :columns], variance_rows[i, k, :varying]
            for c in range(columns):
                d_reading[c] = d_mean[last, c]
            for c in range(varying):
                d_variance[c] = d_joint[last, last, c]
            for p in range(0 if math.isnan(pull) else last):
                _add(d_mean[p], -gain[p], d_reading)
                _add(d_joint[last, p], -gain[p] / 2, d_variance)
                _add(d_mean[p, columns - varying :], pull, d_joint[last, p])
                _add(d_mean[p, columns - varying :], -pull * gain[p] / 2, d_variance)
                for q in range(p + 1):
                    _add(d_joint[p, q], -gain[p], d_joint[last, q])
                    _add(d_joint[p, q], -gain[q], d_joint[last, p])
        for i in range(n):
            for j in range(i):
                for c in range(varying):
                    d_joint[j, i, c] = d_joint[i, j, c]
