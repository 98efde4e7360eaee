"""The sensors' noise as parameters of the fit, which stand beside the weights in the normal equations."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from sdefit.compute.arrays import Array
from sdefit.model.observation import Observation
from sdefit.regression.equations import NormalEquations
from sdefit.regression.solve import inverse_factor


def sensor_entries(n: int) -> list[tuple[int, int, bool]]:
    """For each parameter: its entry (i, j) of the sensors' covariance, and whether it multiplies `x²`."""
    return [*((i, j, False) for i in range(n) for j in range(i + 1)), *((i, i, True) for i in range(n))]


@dataclass(frozen=True, eq=False)
class Scoring:
    """One step of Fisher scoring from a pilot with the sensors `pilot`, which stay as they are if `known`.

    `products` are those of `Sums`, for `count` readings. The sensors' parameters have a flat prior, and are
    integrated out, so that the search for terms sees the weights alone.
    """

    products: Array
    count: int
    pilot: Observation
    known: bool

    @property
    def equations(self) -> NormalEquations:
        reduced = self._reduced
        return NormalEquations(reduced[:-2, :-2], reduced[:-2, -2] + reduced[:-2, -1], self.count)

    @property
    def score(self) -> Array:
        """The part of the equations' moment that the innovations give. The rest leads back to the pilot."""
        return self._reduced[:-2, -1]

    def observation(self, weights: Array, length: float) -> Observation:
        """The sensors that go with `weights`, after this share of the step."""
        if self.known:
            return self.pilot
        values, n = np.zeros(len(self._values)), len(self.pilot.additive)
        values[self._free] = self._regression @ np.append(-weights, [1, length])
        matrix = np.zeros((n, n))
        matrix[np.tril_indices(n)] = values[:-n]
        deviations = np.sqrt(np.maximum(matrix.diagonal(), 0))
        bound = np.outer(deviations, deviations)
        correlations = np.clip(matrix + np.tril(matrix, -1).T, -bound, bound) / (bound + 1e-300)
        sizes, directions = np.linalg.eigh(correlations)
        additive = directions * np.maximum(sizes, 0) @ directions.T * bound
        return replace(self.pilot, additive=additive, proportional=np.maximum(values[-n:], 0))

    def errors(self, factor: Array, squares: Array) -> Array:
        """The standard error (n,) of each sensor's variance at states with these mean `squares`.

        `factor` is the covariance factor of the weights.
        """
        if self.known:
            return np.zeros(len(squares))
        own = self._free | self._is_additive  # a variance that rests at zero is in doubt too
        inverse = _inverse(self._block(own, own))
        loadings = np.array(
            [
                (i == j) * np.eye(len(squares))[i] * squares**grows
                for i, j, grows in sensor_entries(len(squares))
            ]
        )[own].T
        through_weights = loadings @ inverse @ self._sensor_rows[own, :-2] @ factor
        return np.asarray(np.sqrt((loadings @ inverse * loadings).sum(1) + (through_weights**2).sum(1)))

    @cached_property
    def _values(self) -> Array:
        return np.append(
            self.pilot.additive[np.tril_indices(len(self.pilot.additive))], self.pilot.proportional
        )

    @cached_property
    def _is_additive(self) -> Array:
        return np.array([i == j and not grows for i, j, grows in sensor_entries(len(self.pilot.additive))])

    @cached_property
    def _sensors(self) -> Array:
        return np.arange(len(self.products) - 2 - len(self._values), len(self.products) - 2)

    @cached_property
    def _others(self) -> Array:
        """The map from the weights, the pilot and the innovations to all the columns."""
        columns = np.delete(np.eye(len(self.products)), self._sensors, axis=1)
        columns[self._sensors, -2] = 0 if self.known else self._values
        return columns

    @cached_property
    def _sensor_rows(self) -> Array:
        return np.asarray(self.products[self._sensors] @ self._others)

    def _block(self, rows: Array, columns: Array) -> Array:
        return np.asarray(self.products[np.ix_(self._sensors[rows], self._sensors[columns])])

    @cached_property
    def _free(self) -> Array:
        """The parameters that may differ from zero.

        A variance may, unless it is zero and its score points below. A correlation, or a part that grows
        with the reading, must also be worth its place beside every weight, by Schwarz's criterion.
        """
        if self.known:
            return np.zeros(len(self._values), bool)
        additive = self._is_additive
        free = additive & ((self._values > 0) | (self.products[self._sensors, -1] > 0))
        given = np.append(np.arange(self._sensors[0]), self._sensors[free])
        extras, target = self._sensors[~additive], self.products @ self._others[:, -2:].sum(1)
        solved = self.products[np.ix_(extras, given)] @ _inverse(self.products[np.ix_(given, given)])
        own = self.products[extras, extras]
        information = own - (solved * self.products[np.ix_(extras, given)]).sum(1)
        score = target[extras] - solved @ target[given]
        worth = (score**2 > np.log(self.count + 1) * information) & (information > 1e-6 * own)
        noisy = free[additive]
        entries = [
            entry for entry, plain in zip(sensor_entries(len(noisy)), additive, strict=True) if not plain
        ]
        allowed = [
            s > 0 if grows else noisy[i] and noisy[j] for (i, j, grows), s in zip(entries, score, strict=True)
        ]
        free[~additive] = worth & allowed
        return np.asarray(free)

    @cached_property
    def _regression(self) -> Array:
        return np.asarray(_inverse(self._block(self._free, self._free)) @ self._sensor_rows[self._free])

    @cached_property
    def _reduced(self) -> Array:
        whole = self._others.T @ self.products @ self._others
        return np.asarray(whole - self._sensor_rows[self._free].T @ self._regression)


def _inverse(gram: Array) -> Array:
    """With a slight ridge, since features overlap."""
    units = np.sqrt(1e-10 * gram.diagonal() + 1e-300)
    inverse = inverse_factor(gram / np.outer(units, units))[0] / units
    return np.asarray(inverse.T @ inverse)
