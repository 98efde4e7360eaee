"""sdefit, the paper's estimator, SFI and PySINDy on the same tracked paths, each in a process of its own.

Time is that of one fit, with selection and compilation but not imports. Memory is the process's peak.
The law error is the distance of forecasts from the truth's, on the same noise, under controls not trained
on; the drift error is relative, along true paths. Ratios are to sdefit's figure: above 1, sdefit is ahead.
"""

import argparse
import time
import warnings
from dataclasses import dataclass, replace

import numpy as np
from contenders import CONTENDERS
from harness import Unfinished, duration, each_in_own_process, megabytes, print_header, print_row
from problems import DOUBLE_WELL, PENDULUM

from sdefit import systems
from sdefit.model.distance import law_distance

TEST_CONTROLS, TEST_PATHS, TEST_TIMES, TEST_STEPS = 3, 300, 11, 50


@dataclass(frozen=True)
class Problem:
    """`published` holds the paper's ν, time ridge, μ, γ, λ and factor on the control, where it has them."""

    system: systems.System
    polynomial: bool
    depends_on_time: bool = False
    constant_diffusion: bool = True
    sensor_noise: float = 0.0
    published: tuple | None = None

    def runs(self, size):
        rng = np.random.default_rng(0)
        runs = self.system.experiments(n_paths=max(round(size * self.system.n_paths), 2), rng=rng)
        return [replace(run, observations=rng.normal(run.states, self.sensor_noise)) for run in runs]

    def admits(self, tool):
        return bool({"reference": self.published, "sfi-parametric": self.sensor_noise}.get(tool, True))


PROBLEMS = {
    "ou": Problem(systems.OU, True, published=(1, 1.8e-4, 10, 0.1, 1e-5, 1)),
    "controlled-ou": Problem(systems.CONTROLLED_OU, True, published=(1, 1e-3, 10, 0.1, 1e-5, 1)),
    "noisy-ou": Problem(systems.OU, True, sensor_noise=0.1),
    "double-well": Problem(DOUBLE_WELL, True, constant_diffusion=False),
    "pendulum": Problem(PENDULUM, False),
    "dubins": Problem(systems.DUBINS, False, True, published=(0.01, 1e-6, 4.64, 0.01, 1e-6, 1)),
    "fes": Problem(systems.FES, False, True, False, published=(0.215, 1e-3, 4.64, 0.1, 1e-6, 1)),
    "controlled-dubins": Problem(
        replace(systems.CONTROLLED_DUBINS, n_paths=300), False, published=(0.01, 1e-6, 4.64, 0.005, 1e-7, 10)
    ),
}


def errors(model, system):
    laws, squares, times = [], np.zeros(2), system.times(TEST_TIMES)
    for seed in range(1, 1 + (TEST_CONTROLS if system.family else 1)):
        start, control = system.initial(TEST_PATHS, rng=seed), system.draw_control(rng=seed)
        options = {"control": control, "step": system.horizon / TEST_STEPS, "rng": 100 + seed, "warn": False}
        truth = system.sde.simulate(start, times, **options)
        for t, x in zip(times.tolist(), truth.samples, strict=True):
            true, learned = (sde.drift(t, x, truth.control(t)) for sde in (system.sde, model))
            squares += np.sum((learned - true) ** 2), np.sum(true**2)
        try:
            laws.append(law_distance(truth.samples[1:], model.simulate(start, times, **options).samples[1:]))
        except ValueError:  # ours for a divergence, or a peer's for the infinite states that it leads to
            laws.append(np.inf)
    return np.mean(laws), np.sqrt(squares[0] / squares[1])


def contend(tool, problem, runs):
    warnings.simplefilter("ignore")  # the peers' would land inside the table
    fit = CONTENDERS[tool]()
    yield "ready"
    start = time.perf_counter()
    model = fit(runs, problem)
    yield time.perf_counter() - start, megabytes()
    yield errors(model, problem.system)


def compare(name, tools, size, limit):
    problem, ours = PROBLEMS[name], None
    runs = problem.runs(size)
    steps = sum(run.states[:, 1:, 0].size for run in runs)
    about = [name, "yes" if problem.polynomial else "no", f"{steps:,}"]
    for tool in filter(problem.admits, tools):
        try:
            _, (took, memory), (law, drift) = each_in_own_process(contend, tool, problem, runs, limit=limit)
        except Unfinished as why:
            print_row(*about, tool, "", "", why, *[""] * 4)
        else:
            figures = np.array([law, took, memory])
            ratios = [""] * 3 if ours is None else [f"{r:.2f}×" if r < 1e5 else "" for r in figures / ours]
            ours = figures if tool == "sdefit" else ours
            forecast = f"{law:.3g}" if law < 1e3 else "diverged"
            print_row(*about, tool, forecast, f"{drift:.3g}", duration(took), f"{memory:,.0f} MB", *ratios)
        about = [""] * 3


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--problems", nargs="+", choices=PROBLEMS, default=list(PROBLEMS))
    parser.add_argument("--tools", nargs="+", choices=CONTENDERS, default=list(CONTENDERS))
    parser.add_argument("--size", type=float, default=1, help="a factor on the number of paths")
    parser.add_argument("--limit", type=float, default=45, help="seconds for one fit")
    options = parser.parse_args()
    measures = [
        "law error",
        "drift error",
        "time",
        "peak memory",
        "law error ratio",
        "time ratio",
        "memory ratio",
    ]
    print_header("problem", "polynomial", "steps", "tool", *measures)
    for name in options.problems:
        compare(name, [tool for tool in CONTENDERS if tool in options.tools], options.size, options.limit)


if __name__ == "__main__":
    main()
