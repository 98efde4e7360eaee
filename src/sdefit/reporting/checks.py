"""The checks that need no simulation."""

from collections.abc import Iterator, Sequence

import numpy as np

from sdefit.data.domain import TIME
from sdefit.data.experiment import Experiment
from sdefit.model.learned import LearnedSDE
from sdefit.reporting.dynamics import Dynamics
from sdefit.reporting.findings import Finding
from sdefit.reporting.pieces import typical_step
from sdefit.reporting.residuals import Residuals
from sdefit.reporting.wording import duration, input_range, listed

_COARSE = 1.0  # relaxation times in one step
_LEAST_FREEDOM = 0.01  # of a control's standard deviation


def quick_checks(
    dynamics: Dynamics, runs: Sequence[Experiment], residuals: Residuals | None
) -> Iterator[Finding]:
    if any(len(run.times) > 1 for run in runs):
        sampling = _sampling(dynamics, residuals.step if residuals else typical_step(runs), residuals)
        yield sampling
        if residuals and not sampling.alarming:  # long steps leave errors that look like memory
            yield _hidden_state(residuals)
    yield from _measurement_noise(dynamics, residuals)
    if isinstance(dynamics.model, LearnedSDE):
        yield from _controls(dynamics.model)
        yield from _snapshots(dynamics.model)


def _sampling(dynamics: Dynamics, step: float, residuals: Residuals | None) -> Finding:
    names = dynamics.measured
    interval, remedy = duration(step, names), "Sample more often: twice or more in the fastest response time."
    if residuals and residuals.forgetful.any():
        states = listed(np.array(names.state)[residuals.forgetful])
        sentence = (
            f"The sampling is too coarse: readings of {states} taken {interval} apart are nearly unrelated, "
            "so the data shows how widely the state spreads, but hardly how fast it moves."
        )
        return Finding("sampling", "caution", sentence, remedy)
    if dynamics.fastest_rate * step < 1e-3:
        return Finding("sampling", "good", f"The sampling interval, {interval}, is short for these dynamics.")
    response = f"the model's fastest response time, {duration(1 / dynamics.fastest_rate, names)}"
    if dynamics.fastest_rate * step <= _COARSE:
        return Finding("sampling", "good", f"The sampling interval, {interval}, is less than {response}.")
    if dynamics.model.n_hidden:  # the filter follows a fast hidden state between the readings
        sentence = f"The sampling interval, {interval}, is longer than {response}."
        return Finding(
            "sampling", "note", sentence, "Trust forecasts at that interval, but not finer detail."
        )
    sentence = (
        f"The sampling is too coarse: the interval, {interval}, is longer than {response}, "
        "so fast rates and the diffusion may be biased."
    )
    return Finding("sampling", "caution", sentence, remedy)


def _hidden_state(residuals: Residuals) -> Finding:
    names, first, count = residuals.dynamics.measured, residuals.lag_one, residuals.dynamics.model.n_hidden
    another = "another" if count else "a"
    if first is None:
        return Finding(
            "hidden state", "note", "There are too few consecutive steps to look for a hidden state."
        )
    # At lag one, only a positive correlation cannot be sensor noise.
    evidence = [(first, i) for i in np.flatnonzero(first.clear & (first.correlation > 0))]
    evidence += [(echo, i) for echo in residuals.echoes for i in np.flatnonzero(echo.clear)]
    if not evidence:
        return Finding(
            "hidden state", "good", f"The model's errors have no memory: no sign of {another} hidden state."
        )
    echo, strongest = max(evidence, key=lambda pair: abs(pair[0].correlation[pair[1]]))
    states = listed(names.state[i] for i in sorted({i for _, i in evidence}))
    span = "one step" if echo.length == 1 else f"{echo.length} steps"
    return Finding(
        "hidden state",
        "caution",
        f"The errors in {states} have memory: those over {span} predict the next "
        f"(correlation {echo.correlation[strongest]:+.2f}). That points to {another} hidden state, such as "
        "a velocity, a lag or an unrecorded input, or to a part of the drift that the model misses.",
        f"Record the missing quantity, or see whether a fit with hidden={count + 1} (--hidden on the command "
        "line) forecasts held-out data better. "
        "Until then, distrust the diffusion and the width of the forecasts.",
    )


def _measurement_noise(dynamics: Dynamics, residuals: Residuals | None) -> Iterator[Finding]:
    states = np.array(dynamics.measured.state)
    noise = np.broadcast_to(dynamics.model.sensor_noise, states.shape)
    first, sentences = residuals.lag_one if residuals else None, []
    if noise.any():
        sizes = listed(f"{name} (± {std:.3g})" for name, std in zip(states, noise, strict=True) if std)
        sentences.append(f"Measurement noise was found on {sizes}, and is kept out of the diffusion.")
    if residuals and noise.any() and residuals.resolution.any():
        spacings = zip(states, residuals.resolution, strict=True)
        sentences.append(
            f"Readings come in steps of {listed(f'{q:.2g} for {name}' for name, q in spacings if q)}."
        )
    if residuals and first and (missed := first.clear & (first.correlation < 0) & (noise == 0)).any():
        size = np.sqrt(-first.correlation[missed]) * residuals.errors[missed][:, residuals.unbroken].std(1)
        sentences.append(
            f"Each error in {listed(states[missed])} tends to be undone by the next, as by measurement noise "
            f"of about {listed(f'± {std:.2g}' for std in size)}. The model has no such noise, "
            "so its diffusion may be too large."
        )
        remedy = "If that is the sensor's, give its size to sdefit.fit as sensor_noise=, with tracked paths."
        yield Finding("measurement noise", "caution", " ".join(sentences), remedy)
    elif sentences:
        remedy = "Simulated paths are the true states, so they are smoother than the readings."
        yield Finding("measurement noise", "note", " ".join(sentences), remedy)


def _controls(model: LearnedSDE) -> Iterator[Finding]:
    domain, names = model.domain, model.full.names.inputs
    channels = range(domain.size)[domain.controls]
    fixed = [f"{names[i]} (always {domain.low[i]:g})" for i in channels if not domain.varies[i]]
    tied = [names[i] for i in channels if domain.varies[i] and _is_tied(model, i)]
    sentences = []
    if fixed:
        subject = f"The control{'s' * (len(fixed) > 1)} {listed(fixed)}"
        sentences.append(f"{subject} never varied, so the model knows nothing of other values.")
    if tied:
        sentences.append(
            f"{listed(tied)} only moved in step with the state or with another control, "
            "so their effects cannot be told apart."
        )
    if sentences:
        remedy = "Add experiments that vary each control by itself, or leave it out of the fit."
        yield Finding("controls", "caution", " ".join(sentences), remedy)
    elif channels:
        ranges = listed(f"{names[i]} from {input_range(domain, i)}" for i in channels)
        yield Finding("controls", "good", f"Every control varied in training: {ranges}.")


def _is_tied(model: LearnedSDE, channel: int) -> bool:
    """Whether the control is a linear function of the measured states and the other controls."""
    y = model.domain.standardise(model.support)
    y -= y.mean(1, keepdims=True)
    hidden = range(len(y))[model.domain.states][len(model.names.state) :]
    others = np.delete(y, [TIME, channel, *hidden], axis=0).T
    free = y[channel] - others @ np.linalg.lstsq(others, y[channel], rcond=1e-6)[0]
    return len(others) > 2 * len(y) and bool(np.median(np.abs(free)) < _LEAST_FREEDOM * y[channel].std())


def _snapshots(model: LearnedSDE) -> Iterator[Finding]:
    if model.record.from_paths:
        return
    unseen = "a stronger pull with more noise" + (", or a circulation," if model.domain.n_states > 1 else "")
    yield Finding(
        "snapshots",
        "note",
        "The model was fitted to snapshots, which fix how the distribution moves but not how one individual "
        f"does: {unseen} can give the same snapshots.",
        "Rely on forecast distributions. For the drift and diffusion themselves, track some individuals.",
    )
