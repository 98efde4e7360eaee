"""The drift and the diffusion, drawn only where the data was, and the memory in what they leave over."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from matplotlib.axes import Axes

from sdefit.compute.arrays import Array
from sdefit.data.domain import state_input
from sdefit.data.experiment import Names
from sdefit.model.intervals import diffusion_interval, drift_interval, why_no_interval
from sdefit.model.learned import LearnedSDE
from sdefit.reporting.axes import FAINT, FAMILY, MODEL, PLAIN, input_label, label, legend, shown, wrapped
from sdefit.reporting.dynamics import Dynamics
from sdefit.reporting.residuals import Echo
from sdefit.reporting.wording import rounded

_LEAST_INFLUENCE = 0.03  # of the strongest input's
_NEIGHBOURS = 0.15  # of the data, nearest to a slice
_CELLS = 15
_LINE_POINTS = 80


@dataclass(frozen=True, eq=False)
class Coefficient:
    """The drift of one state, given one index, or an entry of the diffusion matrix, given two."""

    dynamics: Dynamics
    entry: tuple[int] | tuple[int, int]

    def __call__(self, z: Array) -> Array:
        source = self.dynamics
        return np.asarray((source.drift if len(self.entry) == 1 else source.diffusion)(z)[self.entry])

    @property
    def title(self) -> str:
        states = [shown(self.dynamics.names.state[i]) for i in dict.fromkeys(self.entry)]
        kind = (
            "drift of" if len(self.entry) == 1 else "diffusion of" if len(states) == 1 else "noise shared by"
        )
        return f"{kind} {' and '.join(states)}"

    @cached_property
    def inputs(self) -> list[int]:
        """The inputs that matter, the strongest first: those whose shuffling changes the value."""
        z = self.dynamics.inputs[:, -500:]
        values, order = self(z), np.random.default_rng(0).permutation(z.shape[1])
        shuffled = (np.where(row[:, None], z[:, order], z) for row in np.eye(len(z), dtype=bool))
        # A handwritten model may be undefined at some of the shuffled points.
        influence = np.nan_to_num([np.abs(self(other) - values) for other in shuffled], posinf=0).mean(1)
        least = max(_LEAST_INFLUENCE * influence.max(), 1e-9 * np.abs(values).mean())
        return [int(i) for i in np.argsort(-influence) if influence[i] > least]

    def band(self, z: Array) -> Array:
        """The 90% interval (2, P). Where the model has none, it has no width and so does not show."""
        model, is_drift = self.dynamics.model.full, len(self.entry) == 1
        if not isinstance(model, LearnedSDE) or why_no_interval(
            model, model.drift_field if is_drift else model.diffusion_field
        ):
            return np.tile(self(z), (2, 1))
        ends = (drift_interval if is_drift else diffusion_interval)(model, z, 0.9)
        return np.array([np.moveaxis(end, 0, -1)[self.entry] for end in ends])

    @property
    def is_variance(self) -> bool:
        return len(self.entry) == 2 and len(set(self.entry)) == 1

    def draw(self, ax: Axes, against: int | None = None) -> None:
        """Slices along one input, by default the strongest, at up to three values of the next."""
        names, z = self.dynamics.names, self.dynamics.inputs
        along = (*self.inputs, state_input(self.entry[0]))[0] if against is None else against
        others = [i for i in self.inputs if i != along]
        slices = list(self._slices(along, others))
        for line, colour in zip(slices, FAMILY if len(slices) > 1 else [MODEL], strict=False):
            ax.fill_between(line[along], *self.band(line), color=colour, alpha=0.2, lw=0)
            level = rounded(line[others[0], 0], self.dynamics.domain.scale[others[0]]) if others else None
            ax.plot(line[along], self(line), color=colour, lw=1.8, label=level)
        rug, drawn = z[along, -200:], np.hstack(slices)[along]
        rug = rug[(rug >= drawn.min()) & (rug <= drawn.max())]  # or one stray point would stretch the axis
        ax.plot(rug, 0.02 + 0 * rug, "|", color=FAINT, alpha=0.35, ms=6, transform=ax.get_xaxis_transform())
        low, high = 0.0 if self.is_variance else ax.get_ylim()[0], ax.get_ylim()[1]
        ax.set_ylim(low, high + (0.25 if others else 0.1) * (high - low))
        if others:
            legend(ax, f"at {shown(names.inputs[others[0]])}")
        label(ax, input_label(names, along), self.title)

    def _slices(self, along: int, others: list[int]) -> Iterator[Array]:
        """Lines (D, P) through observed points, each as long as the data near it reaches."""
        z = self.dynamics.inputs
        y = self.dynamics.domain.standardise(z)[others]
        anchors = {z[others[0], k]: k for k in _anchors(y)} if others else {0.0: 0}  # one for each value
        for anchor in anchors.values():
            distance = np.linalg.norm(y - y[:, [anchor]], axis=0)
            reach = np.quantile(z[along, distance <= np.quantile(distance, _NEIGHBOURS)], [0.005, 0.995])
            line = np.repeat(z[:, [anchor]], _LINE_POINTS, axis=1)
            line[along] = np.linspace(reach[0], reach[1], _LINE_POINTS)
            yield line

    def draw_map(self, ax: Axes, plane: tuple[int, int]) -> None:
        """The mean over the data in each cell of the plane of two inputs."""
        z, names = self.dynamics.inputs, self.dynamics.names
        cells = ax.hexbin(
            z[plane[0]], z[plane[1]], C=self(z), gridsize=_CELLS, cmap="viridis", linewidths=0.3
        )
        ax.figure.colorbar(cells, ax=ax).set_label(wrapped(self.title), **PLAIN)
        label(ax, *(input_label(names, i) for i in plane))


def _anchors(y: Array) -> Iterator[int]:
    """Of points (k, P), those with a low, a middling and a high first input, and typical other ones."""
    for value in np.quantile(y[0], [0.15, 0.5, 0.85], method="nearest"):
        offset = np.abs(y[0] - value)
        near = np.flatnonzero(offset <= np.quantile(offset, 0.03))
        yield int(near[(offset[near] + np.square(y[1:, near]).sum(0)).argmin()])


def draw_flow(ax: Axes, dynamics: Dynamics, states: tuple[int, int]) -> None:
    """Arrows of the mean drift over the data in each cell of the plane of two states."""
    z = dynamics.inputs
    points, drift = z[dynamics.domain.states][list(states)], dynamics.drift(z)[list(states)]
    width = (np.ptp(points, axis=1)[:, None] + 1e-300) / _CELLS
    corners = np.minimum((points - points.min(1)[:, None]) // width, _CELLS - 1)
    cells, cell = np.unique(corners, axis=1, return_inverse=True)
    arrows = np.array([np.bincount(cell.ravel(), row) for row in drift]) / np.bincount(cell.ravel())
    centres = points.min(1)[:, None] + (cells + 0.5) * width
    scale = float(np.quantile(np.linalg.norm(arrows / width, axis=0), 0.9)) or 1.0
    ax.plot(*points, ".", color=FAINT, ms=2.5, mew=0, alpha=0.35, rasterized=True)
    ax.quiver(
        *centres, *arrows, color=MODEL, angles="xy", scale_units="xy", scale=scale, pivot="middle", zorder=3
    )
    label(ax, *(shown(dynamics.names.state[i]) for i in states))


def draw_memory(ax: Axes, echoes: list[Echo], names: Names) -> None:
    lengths = [echo.length for echo in echoes]
    chance = np.array([2 * echo.error.max() for echo in echoes])
    ax.fill_between(lengths, -chance, chance, color=FAINT, alpha=0.25, lw=0)
    lines = ax.plot(lengths, [echo.correlation for echo in echoes], "o-", ms=3.5, lw=1.4)
    ax.set_xscale("log", base=2)
    ax.set_xticks(lengths, [str(length) for length in lengths])
    ax.set_ylim(-1, 1)
    label(ax, "steps in a window", "correlation with the next")
    for line, name in zip(lines, names.state, strict=True):
        line.set_label(f" {shown(name)}")  # a leading underscore would hide it
    legend(ax)
