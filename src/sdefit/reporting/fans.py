"""Forecasts drawn against the data."""

from dataclasses import dataclass

import numpy as np
from matplotlib.axes import Axes

from sdefit.compute.arrays import Array, Seed, spaced, varies
from sdefit.data.controls import Constant, OpenLoop, Sampled
from sdefit.data.domain import TIME
from sdefit.data.experiment import Experiment, Names
from sdefit.model.forecast import forecast_from_start
from sdefit.reporting.axes import DATA, FAINT, MODEL, input_label, label, legend, shown
from sdefit.reporting.dynamics import Dynamics
from sdefit.reporting.pieces import is_record, thinned
from sdefit.reporting.trials import windows
from sdefit.reporting.wording import rounded

_LEVELS = (0.05, 0.25, 0.5, 0.75, 0.95)
_FORECASTS, _RECORD_FORECASTS = 1000, 300
_WINDOWS = 8
_MOST_TIMES, _MARKED_TIMES = 300, 13
_DOTS = 1200


@dataclass(frozen=True, eq=False)
class Fan:
    """The `parts` of one experiment, and a forecast of each from its own start."""

    names: Names
    parts: list[Experiment]
    forecasts: list[Experiment]

    @classmethod
    def of(cls, dynamics: Dynamics, run: Experiment, rng: Seed, uncertainty: bool = False) -> "Fan":
        generator, count = np.random.default_rng(rng), _RECORD_FORECASTS if is_record(run) else _FORECASTS
        if is_record(run):
            fullest = int((~np.isnan(run.states).any(2)).sum(1).argmax())
            run = run.piece(paths=slice(fullest, fullest + 1))
        parts = windows(dynamics, thinned(run, _FORECASTS), _WINDOWS, adjoining=True)
        if not parts:
            raise ValueError(f"{run} has nothing to forecast: it needs a complete row, and one after it")
        forecasts = [
            forecast_from_start(dynamics.model, part, n_paths=count, rng=generator, uncertainty=uncertainty)
            for part in parts
        ]
        return cls(dynamics.measured, parts, forecasts)

    @property
    def is_record(self) -> bool:
        return is_record(self.parts[0])

    def draw(self, ax: Axes, state: int) -> None:
        for i, (part, forecast) in enumerate(zip(self.parts, self.forecasts, strict=True)):
            hide = "_" * (i > 0)  # Matplotlib leaves such labels out of a legend
            rows = spaced(len(part.times), _MOST_TIMES)
            times, bands = part.times[rows], _quantiles(_values(forecast, rows, state))
            ax.fill_between(
                times, bands[0], bands[4], color=MODEL, alpha=0.16, lw=0, label=f"{hide}90% forecast"
            )
            ax.fill_between(times, bands[1], bands[3], color=MODEL, alpha=0.24, lw=0)
            ax.plot(times, bands[2], color=MODEL, lw=1.6)
            if not self.is_record:
                _draw_population(ax, times, _values(part, rows, state))
                continue
            seen = ~np.isnan(part.states[0, :, state])
            ax.plot(part.times[seen], part.states[0, seen, state], color=DATA, lw=0.9, label=f"{hide}data")
            if i:
                ax.axvline(times[0], color=FAINT, lw=0.5)
        label(ax, input_label(self.names, TIME), shown(self.names.state[state]))

    def draw_distribution(self, ax: Axes, state: int) -> None:
        """The last snapshot or, of a record, all the values visited."""
        seen, forecast = (self._compared(runs, state) for runs in (self.parts, self.forecasts))
        ends = np.concatenate(
            [np.quantile(values, [0.002, 0.998]) for values in (seen, forecast) if values.size]
        )
        # NumPy widens a range of zero, but refuses one that is only rounding.
        edges = np.histogram_bin_edges(
            ends if varies(ends) else ends[:1], int(np.clip(len(seen) ** 0.5, 8, 40))
        )
        heights = [np.histogram(v, edges)[0] / np.diff(edges) / max(len(v), 1) for v in (seen, forecast)]
        ax.stairs(heights[0], edges, fill=True, color=FAINT, alpha=0.45, label="data")
        ax.stairs(heights[1], edges, color=MODEL, lw=1.6, label="forecast")
        times = self.parts[0].times
        when = (
            "any time"
            if self.is_record
            else f"{shown(self.names.time)} = {rounded(times[-1], np.ptp(times) / 10)}"
        )
        label(ax, f"{shown(self.names.state[state])} at {when}", "density")
        legend(ax)

    def _compared(self, runs: list[Experiment], state: int) -> Array:
        if self.is_record:
            values = np.concatenate([run.states[:, :, state].ravel() for run in runs])
            return np.asarray(values[~np.isnan(values)])
        return _values(runs[0], [-1], state)[0]

    @property
    def has_control(self) -> bool:
        """Whether there is one changing control to draw."""
        control = self.parts[0].control
        return (
            isinstance(control, OpenLoop)
            and not isinstance(control, Constant)
            and (control.n_paths or 1) == 1
        )

    def draw_control(self, ax: Axes, channel: int) -> None:
        control, times = self.parts[0].control, np.unique(np.concatenate([part.times for part in self.parts]))
        assert isinstance(control, OpenLoop)
        if not isinstance(control, Sampled):
            times = np.linspace(times[0], times[-1], _MOST_TIMES)
        times = np.union1d(times, control.breaks(times))
        held = isinstance(control, Sampled) and control.hold == "previous"
        values = control.series(times)[0, :, channel]
        ax.plot(times, values, color=FAINT, lw=1.2, drawstyle="steps-post" if held else "default")
        label(ax, input_label(self.names, TIME), f"control {shown(self.names.control[channel])}")


def _values(run: Experiment, rows: Array | list[int], state: int) -> list[Array]:
    """One state's observed values at each of `rows`."""
    clouds = run.states[:, rows, state].T if run.tracked else [run.samples[row][:, state] for row in rows]
    return [cloud[~np.isnan(cloud)] for cloud in clouds]


def _quantiles(clouds: list[Array]) -> Array:
    return np.transpose(
        [np.quantile(c, _LEVELS) if c.size else np.full(len(_LEVELS), np.nan) for c in clouds]
    )


def _draw_population(ax: Axes, times: Array, clouds: list[Array]) -> None:
    """Some individuals as dots, and the same quantiles as the fan's edges and middle."""
    rng, marked = np.random.default_rng(0), spaced(len(times), _MARKED_TIMES)
    dots = [rng.permutation(clouds[i])[: _DOTS // len(marked)] for i in marked]
    at = np.repeat(times[marked], [len(values) for values in dots])
    at = at + rng.uniform(-0.005, 0.005, len(at)) * np.ptp(times)
    ax.plot(at, np.concatenate(dots), ".", color=DATA, ms=2.4, mew=0, alpha=0.3, rasterized=True)
    low, _, middle, _, high = _quantiles(clouds)[:, marked]
    ax.plot(times[marked], middle, "o", color=DATA, ms=3.2, label="data: 5%, median, 95%")
    ax.plot(np.tile(times[marked], 2), np.append(low, high), "_", color=DATA, ms=6, mew=1.3)
