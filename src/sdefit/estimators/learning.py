"""The algorithm behind `fit`, for arguments that have been checked."""

import warnings
from collections.abc import Callable

import numpy as np

from sdefit.compute.arrays import Device, Item
from sdefit.compute.parallel import Executor
from sdefit.data.experiment import Experiment, check_same_system
from sdefit.data.shards import Shard
from sdefit.estimators.account import with_record
from sdefit.estimators.hard.fit import harden_search
from sdefit.estimators.hidden.signs import with_hidden_if_needed
from sdefit.estimators.paths.fit import fit_paths
from sdefit.estimators.paths.survey import Survey, survey
from sdefit.estimators.redundancy import Redundancy
from sdefit.estimators.rounds import Rounds
from sdefit.estimators.rows import TooLittleData
from sdefit.estimators.search import Search
from sdefit.estimators.settings import Settings
from sdefit.estimators.snapshots.fit import checked_by_snapshots
from sdefit.estimators.snapshots.rows import WeakRows
from sdefit.estimators.sources import Rows
from sdefit.estimators.strong.fit import fit_strong
from sdefit.estimators.strong.options import StrongOptions
from sdefit.model.learned import LearnedSDE
from sdefit.model.observation import warn_of_glitches
from sdefit.model.record import Method


def learn(
    experiments: list[Experiment],
    shards: list[Shard],
    method: Method,
    settings: Settings,
    strong_options: StrongOptions,
    executor: Executor | None,
    device: Device,
) -> LearnedSDE:
    if not shards and (redundancy := Redundancy.among(experiments)):
        experiments, settings = [*map(redundancy.reduced, experiments)], redundancy.reduced_settings(settings)
        return redundancy.restored(learn(experiments, [], method, settings, strong_options, executor, device))
    if settings.hidden not in ("auto", 0) and (
        method in ("weak", "strong") or not all(r.tracked for r in experiments)
    ):
        raise ValueError("hidden states show only along tracked paths; leave out the snapshots, or hidden=")
    if method == "strong":
        return fit_strong(experiments, settings, strong_options, executor=executor)
    paths, snapshots = _sources(experiments, shards, method, settings, executor, device)
    if paths:
        search, history = fit_paths(paths, snapshots, settings, device)
    else:
        search = Search(Rounds(Rows(None, snapshots), settings))
        history = search.from_linear(search.linear())
    outcome = checked_by_snapshots(search, history, snapshots) if snapshots else history[-1]
    if paths:
        warn_of_glitches(glitches := [*paths.glitches, *outcome.glitches])
        if glitches:
            outcome = outcome.noting("glitches", f"{len(glitches)} reading(s) left out as gross errors")
    model = with_record(outcome, search.rows, settings, len(experiments) + len(paths.labels if paths else ()))
    if settings.constraint == "hard":
        return harden_search(model, outcome.choices, search.rows, settings.centres)
    if search.rows.paths and not snapshots and settings.allows_hidden:
        return with_hidden_if_needed(search.rows.paths, model, outcome, settings)
    return model


def _sources(
    experiments: list[Experiment],
    shards: list[Shard],
    method: Method,
    settings: Settings,
    executor: Executor | None,
    device: Device,
) -> tuple[Survey | None, WeakRows | None]:
    paths: list[Experiment | Shard] = [*(r for r in experiments if r.tracked and method != "weak"), *shards]
    snapshots = [run for run in experiments if not run.tracked or method == "weak"]
    if snapshots and method == "transition":
        raise ValueError('method="transition" needs tracked paths, and some runs are snapshots; use "auto"')
    if not snapshots:
        return survey(paths, executor), None
    if paths and (found := _if_usable(lambda: survey(paths, executor))):
        check_same_system(found.names, snapshots[0].names, "the snapshots' experiment")
        return found, _if_usable(lambda: WeakRows(snapshots, executor, device))
    if np.any(settings.sensor_noise):
        raise ValueError("sensor_noise can be separated only on tracked paths; leave it out for snapshots")
    return None, WeakRows(snapshots, executor, device)


def _if_usable(build: Callable[[], Item]) -> Item | None:
    try:
        return build()
    except TooLittleData as reason:
        warnings.warn(f"some runs are left out: {reason}", stacklevel=2)
        return None
