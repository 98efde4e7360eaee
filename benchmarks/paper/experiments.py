"""Section 5: the five experiments, at the paper's sizes, with its scalar diffusion and soft constraint."""

import warnings
from dataclasses import dataclass

from measures import Errors, Judge, table

import sdefit
from sdefit import systems

FRAMES = ("moving", "fixed")


@dataclass(frozen=True)
class Outcome:
    """One experiment. `models` and `errors` have an entry for each frame."""

    system: systems.System
    runs: list[sdefit.Experiment]
    test_controls: list
    models: dict[str, sdefit.LearnedSDE]
    errors: dict[str, Errors]


def unseen_controls(system):
    if system is systems.CONTROLLED_DUBINS:
        return [systems.arc(amplitude) for amplitude in (-1, -0.5, 0, 0.5, 1)]
    return [system.draw_control(rng=seed) for seed in range(200, 203 if system.family else 201)]


def reproduce(system, *, quick):
    runs = system.experiments(snapshots=True, rng=0, **({"n_paths": 100, "n_times": 21} if quick else {}))
    options = {"points": 500, "centres": 12} if quick else {}
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "the best strong-form fit misses")  # the table says by how much
        models = {
            frame: sdefit.fit(runs, method="strong", diffusion="scalar", frame=frame, **options)
            for frame in FRAMES
        }
    judge = Judge(system, unseen_controls(system), n_paths=200 if quick else 4000, n_times=21)
    errors = {frame: judge.errors(model) for frame, model in models.items()}
    return Outcome(system, runs, judge.controls, models, errors)


def report(outcomes):
    measures = {"law": "law", "l2": "L²", "sup": "sup"}
    header = ["system", *(f"{frame}: {label}" for frame in FRAMES for label in measures.values())]
    rows = [
        [name, *(f"{getattr(outcome.errors[frame], key):.3f}" for frame in FRAMES for key in measures)]
        for name, outcome in outcomes.items()
    ]
    return table(header, rows)
