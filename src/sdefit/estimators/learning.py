"""The algorithm behind `fit`, for arguments that have been checked."""

from sdefit.compute.arrays import Device
from sdefit.compute.parallel import Executor
from sdefit.data.experiment import Experiment
from sdefit.data.shards import Shard
from sdefit.estimators.account import with_record
from sdefit.estimators.hard.fit import harden_search
from sdefit.estimators.redundancy import Redundancy
from sdefit.estimators.search import Search
from sdefit.estimators.settings import Settings
from sdefit.estimators.sources import rows_from
from sdefit.estimators.strong.fit import fit_strong
from sdefit.estimators.strong.options import StrongOptions
from sdefit.model.learned import LearnedSDE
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
    if method == "strong":
        return fit_strong(experiments, settings, strong_options, executor=executor)
    rows = rows_from(experiments, shards, method, settings, executor, device)
    outcome = Search(rows, settings).run()
    streamed = rows.paths.streamed_experiments if rows.paths else 0
    model = with_record(outcome, rows, settings, len(experiments) + streamed)
    if settings.constraint == "hard":
        return harden_search(model, outcome.choices, rows, settings.centres)
    return model
