"""A model as a Gymnasium environment."""

from typing import Any

import gymnasium
import numpy as np
from numpy.typing import ArrayLike

from sdefit.compute.arrays import Array, as_floats
from sdefit.data.controls import Sampled
from sdefit.data.delays import as_record
from sdefit.decisions.assessment import Loss, RunningCost, checked_horizon, per_path
from sdefit.decisions.reach import as_bounds
from sdefit.model.sde import SDE
from sdefit.model.starts import Origin, begin
from sdefit.model.stepping import Batch, Stepper


class SDEEnv(gymnasium.Env[Array, Array]):
    """One path an episode, with an action held between `times`. The arguments are those of `sdefit.plan`.

    Rewards add up to minus the cost: `running_cost` by the trapezoid rule, and `loss` on the last step,
    which is truncated. Actions are clipped to `bounds`. They act after the model's delays. Observations are
    the measured states, with the model's measurement noise; `info` has the time `"t"` and the true `"state"`,
    hidden ones included.
    """

    def __init__(
        self,
        model: SDE,
        x0: Origin,
        times: ArrayLike,
        *,
        bounds: tuple[ArrayLike, ArrayLike],
        loss: Loss | None = None,
        running_cost: RunningCost | None = None,
    ) -> None:
        self.model, self.loss, self.running_cost = model, loss, running_cost
        self.times = checked_horizon(times, loss, running_cost)
        self.low, self.high = as_bounds(bounds, model)
        self.x0 = x0
        self._n = begin(model, x0, self.times, None, 1, self.np_random).states.shape[1] - model.n_hidden
        self.action_space = gymnasium.spaces.Box(self.low, self.high, dtype=np.float64)
        self.observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (self._n,), np.float64)
        self._stepper: Stepper | None = None
        self._row = 0

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Array, dict[str, Any]]:
        super().reset(seed=seed)
        start = begin(self.model, self.x0, self.times, None, 1, self.np_random)
        self._actions = Sampled(self.times, np.zeros((len(self.times) - 1, len(self.low))))
        self._acting = start.acting(self._actions, self.times)  # it sees each action as it is filled in
        noise = np.random.SeedSequence(int(self.np_random.integers(2**63)))
        span = float(self.times[-1] - self.times[0])
        self._stepper = Stepper(Batch(self.model.full, start.states, self._acting, noise), np, None, span)
        self._row = 0
        return self._observe(start.states[0].copy())

    def step(self, action: ArrayLike) -> tuple[Array, float, bool, bool, dict[str, Any]]:
        stepper = self._stepper
        if stepper is None or self._row == len(self.times) - 1:
            raise gymnasium.error.ResetNeeded("no episode is running; call reset()")
        u = as_floats(action, "action").ravel()
        if u.shape != self.low.shape:
            raise ValueError(f"action must have shape {self.low.shape}, not {np.shape(action)}")
        u = u.clip(self.low, self.high)
        ends, before = self.times[self._row : self._row + 2], stepper.x.T.copy()
        self._actions.values[self._row] = u
        stepper.control = as_record(self._acting, ends)
        list(stepper.through(np.union1d(ends, stepper.control.breaks(ends))))
        self._row += 1
        after, last, cost = stepper.x.T.copy(), self._row == len(self.times) - 1, 0.0
        if self.running_cost is not None:
            for t, x in zip(ends.tolist(), (before[:, : self._n], after[:, : self._n]), strict=True):
                cost += per_path(self.running_cost(t, x, u[None]), 1, "running_cost")[0] * np.ptp(ends) / 2
        if last and self.loss is not None:
            cost += per_path(self.loss(after[:, : self._n]), 1, "loss")[0]
        observation, info = self._observe(after[0])
        return observation, -float(cost), False, last, info

    def _observe(self, state: Array) -> tuple[Array, dict[str, Any]]:
        reading = state[: self._n] + self.model.sensor_noise * self.np_random.standard_normal(self._n)
        return reading, {"t": float(self.times[self._row]), "state": state}
