"""From what a user gives to what the equations need: every state, and the control as it acts."""

from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from sdefit.compute.arrays import Array
from sdefit.data.controls import Control, ControlLike, Feedback, as_control
from sdefit.data.delays import DelayedFeedback, as_record, delayed
from sdefit.data.experiment import Experiment
from sdefit.model.arguments import as_samples, check_channels, on_every_channel, starting_rows
from sdefit.model.roots import root

if TYPE_CHECKING:
    from sdefit.model.sde import SDE

Origin: TypeAlias = ArrayLike | Experiment


@dataclass(frozen=True, eq=False)
class Start:
    """Paths of `model.full` that begin at `states` (P, n + n_hidden), each after its own `past`, if any."""

    model: "SDE"
    states: Array
    control: Control
    past: Experiment | None

    def __getitem__(self, paths: Array) -> "Start":
        past = self.past and _some(self.past, paths)
        return Start(self.model, self.states[paths], self.control.for_paths(paths), past)

    def acting(self, control: Control, times: Array) -> Control:
        """`control` as `model.full` must be given it."""
        law = on_measured(self.model, control)
        return delayed(law, self.model.delays, times, self.states, self.past)


@dataclass(frozen=True, eq=False, repr=False)
class Forecast(Experiment):
    """Paths of the measured states, and the `whole` paths of `model.full` behind them."""

    whole: Experiment | None = None

    def piece(self, **which: Any) -> Experiment:
        return replace(super().piece(**which), whole=self.whole and self.whole.piece(**which))  # type: ignore[call-arg]


def begin(
    model: "SDE",
    x0: Origin,
    times: Array,
    control: ControlLike,
    n_paths: int | None,
    rng: np.random.Generator,
) -> Start:
    """One start for each path. Hidden states that `x0` lacks are drawn given the first control, if any."""
    held, n = as_control(control), len(model.names.state) if model.names else None
    held.check_covers(times)
    held = on_every_channel(model.names, held)
    if isinstance(x0, Experiment):
        _check_history(x0, times)
        estimate = model.filter(x0)
        rows, held = starting_rows(np.arange(len(x0.states))[:, None], held, n_paths, len(times), rng)
        mean, factor = estimate.mean[rows[:, 0], -1], root(estimate.covariance[:, -1].T)[..., rows[:, 0]]
        states = mean + np.einsum("ijp,pj->pi", factor, rng.standard_normal(mean.shape))
        first_needed = max(int(np.searchsorted(x0.times, times[0] - model.delays.max(initial=0))) - 1, 0)
        past = _some(x0.piece(rows=slice(first_needed, None)), rows[:, 0]) if model.delays.any() else None
    else:
        samples = as_samples(model.names, x0, model.n_hidden)
        (states, held), past = starting_rows(samples, held, n_paths, len(times), rng), None
    if model.full is not model and control is not None:
        check_channels(model.names, held.at(float(times[0]), states[:, :n]).shape[1])
    if model.n_hidden and states.shape[1] == n:
        first = delayed(held, model.delays, times, states, None).at(float(times[0]), states)
        states = model.hidden_law(first.shape[1] > 0).drawn(states, first, rng)
    return Start(model, states, held, past)


def simulate_measured(start: Start, times: Array, **options: Any) -> Experiment:
    """Simulate `model.full`, and keep what is measured."""
    model, count = start.model, len(start.states)
    check_channels(model.names, on_measured(model, start.control).at(float(times[0]), start.states).shape[1])
    acting = as_record(start.acting(start.control, times), times)
    whole = model.full.simulate(start.states, times, control=acting, n_paths=count, warn=False, **options)
    if model.full is model or model.names is None:
        return whole
    states = whole.states[..., : len(model.names.state)]
    return Forecast(times, states, start.control, model.names, whole=whole)


def whole_of(model: "SDE", run: Experiment) -> Experiment:
    """`run` with every state of `model.full`. Hidden ones are NaN, unless `model` simulated it."""
    if not (isinstance(run, Forecast) and run.whole and run.whole.n_states == run.n_states + model.n_hidden):
        return unread(model, run)
    if isinstance(run.whole.control, DelayedFeedback):  # it cannot be asked again; its range is the same
        return replace(run.whole, control=on_measured(model, run.control))
    return run.whole


def unread(model: "SDE", run: Experiment) -> Experiment:
    """`run` with a sensor that is never read for each hidden state."""
    if not model.n_hidden or not model.full.names:
        return run
    states = np.pad(run.states, [(0, 0), (0, 0), (0, model.n_hidden)], constant_values=np.nan)
    return Experiment(run.times, states, on_measured(model, run.control), model.full.names, run.label)


def on_measured(model: "SDE", control: Control) -> Control:
    """A feedback law sees only the measured states."""
    if model.n_hidden and isinstance(control, Feedback):
        return Feedback(partial(_without_last, control.function, model.n_hidden))
    return control


def _without_last(function: Any, count: int, t: float, x: Array) -> Any:
    return function(t, x[:, :-count])


def _some(run: Experiment, paths: Array) -> Experiment:
    return Experiment(run.times, run.states[paths], run.control.for_paths(paths), run.names)


def _check_history(history: Experiment, times: Array) -> None:
    if not history.tracked:
        raise ValueError("a history must be tracked paths; to start from a snapshot, pass its .samples[-1]")
    end = history.times[-1]
    if abs(end - times[0]) > 1e-9 * (times[-1] - history.times[0]) + 4 * np.spacing(abs(end)):
        raise ValueError(
            f"the history ends at t = {end:.10g}, but the forecast begins at {times[0]:.10g}; "
            "make times[0] the history's last time"
        )
    if np.isnan(history.states).all((1, 2)).any():
        raise ValueError("a path of the history has no readings; leave it out")
