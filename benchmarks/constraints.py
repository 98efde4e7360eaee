"""The hard constraint against the soft one: errors on unseen controls, as means over three data sets."""

import time

import numpy as np

import sdefit
from sdefit import systems
from sdefit.model.distance import law_distance


def turning_noise(t, x, u):
    """An ellipse of noise that turns with the first state, and lengthens with the control."""
    along = np.column_stack([np.cos(x[:, 0]), np.sin(x[:, 0])])
    return 0.02 * np.eye(2) + (0.2 + 0.1 * np.tanh(u))[:, :, None] * along[:, :, None] * along[:, None]


def square_root_noise(t, x, u):
    return 0.3 * np.maximum(x, 0)[:, :, None]


def two_steps(rng):
    return systems.two_step(*rng.uniform([0.2, 0.2, 3], [1.5, 1.5, 7]))


TURNING = sdefit.SDE(lambda t, x, u: (u * [1, -1] - x) / 2, turning_noise)
SQUARE_ROOT = sdefit.SDE(lambda t, x, u: u - x, square_root_noise)
PROBLEMS = [
    systems.System("turning ellipse", TURNING, (0, 0), 0.6, 10, 500, 10, two_steps),
    systems.System("square root", SQUARE_ROOT, (1,), 0.2, 10, 500, 10, two_steps),
    systems.FES,
]


def errors(system, model):
    """The law distance, and the relative error of the diffusion along the true paths."""
    start, times, laws, squares = system.initial(1000, rng=10), system.times(21), [], np.zeros(2)
    for seed in range(20, 23):
        options = {"control": system.draw_control(rng=seed), "step": system.horizon / 200, "rng": seed}
        true, ours = (sde.simulate(start, times, warn=False, **options) for sde in (system.sde, model))
        laws.append(law_distance(true.samples[1:], ours.samples[1:]))
        for t, x in zip(times.tolist(), true.samples, strict=True):
            a, learned = (sde.diffusion(t, x, true.control.at(t, x)) for sde in (system.sde, model))
            squares += np.sum((learned - a) ** 2), np.sum(a**2)
    return np.mean(laws), np.sqrt(squares[0] / squares[1])


def share_indefinite(model, count=100_000):
    """Of points 1 to 100 standard deviations out, where the diffusion is indefinite before clipping."""
    rng, domain = np.random.default_rng(0), model.domain
    offsets = rng.normal(size=(domain.size, count)) * 10 ** rng.uniform(0, 2, count)
    entries = model.diffusion_field(domain.mean[:, None] + domain.scale[:, None] * offsets)
    if len(entries) > domain.n_states:
        entries = np.linalg.eigvalsh(entries[model.entry_of].transpose(2, 0, 1)).T
    return np.mean(entries.min(0) < 0)


def measure(system, method, constraint, seed):
    runs, start = system.experiments(rng=seed), time.perf_counter()
    model = sdefit.fit(runs, method=method, constraint=constraint)
    return time.perf_counter() - start, *errors(system, model), share_indefinite(model)


def main():
    print("| system | method | constraint | fit, s | law | diffusion | indefinite |\n" + "|---" * 7 + "|")
    for system in PROBLEMS:
        for method in ("transition", "weak"):
            for constraint in ("soft", "hard"):
                figures = np.mean([measure(system, method, constraint, seed) for seed in range(3)], 0)
                cells = "{:.1f} | {:.4f} | {:.3f} | {:.0%}".format(*figures)
                print(f"| {system.name} | {method} | {constraint} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
