"""`fit`: from experiments to a learned SDE."""

from collections.abc import Iterable, Mapping
from dataclasses import fields
from typing import Any, Literal, get_args

from numpy.typing import ArrayLike

from sdefit.compute.arrays import Device, check_choice, device_namespace
from sdefit.compute.parallel import Executor, serial_blas
from sdefit.data.experiment import Experiment, as_experiments
from sdefit.data.shards import Shard
from sdefit.estimators.settings import Settings
from sdefit.estimators.strong.options import StrongOptions
from sdefit.model.learned import LearnedSDE
from sdefit.model.record import Constraint, Method, Structure


def fit(
    runs: Experiment | Shard | Iterable[Experiment | Shard],
    *,
    method: Method = "auto",
    hidden: int | Literal["auto"] = "auto",
    time_dependent: bool | Literal["auto"] = "auto",
    diffusion: Structure = "auto",
    constraint: Constraint = "soft",
    kernel: str = "gaussian",
    length_scales: ArrayLike | Mapping[str, float] | None = None,
    ridge: float | None = None,
    centres: int | None = None,
    floor: ArrayLike | None = None,
    sensor_noise: ArrayLike | None = None,
    executor: Executor | None = None,
    device: Device = "cpu",
    **strong_options: Any,
) -> LearnedSDE:
    """Learn the drift and diffusion from one experiment or many. The same data gives the same model.

    Parameters
    ----------
    runs : experiments, or shards from `scan`
        Tracked paths and snapshots may be mixed.
    method : "auto", "transition", "weak" or "strong"
        "auto" takes transition rows from tracked paths and weak rows from snapshots. "strong" is the
        paper's estimator.
    hidden : "auto" or a whole number
        How many unmeasured states to add, from tracked paths. "auto" adds those that the data needs, and a
        delay for each control that has one. 0 gives a model of the measured states alone, with no delay.
    time_dependent : "auto", True or False
        Whether the coefficients may depend on time itself. "auto" allows it unless hidden states and the
        controls explain the data as well. False keeps time out of the search for terms.
    diffusion : "auto", "constant", "scalar", "diagonal" or "full"
        "scalar" is one function times the identity. "auto" takes the simplest form that fits.
    constraint : "soft" or "hard"
        Whether `a ⪰ κ` is imposed at points, with eigenvalues clipped elsewhere, or holds by construction.
    kernel : "gaussian" or "matern"
    length_scales : one for each of `(t, x, u)`, in order or by name, in the data's units
        Replaces the search for terms by the linear terms and one kernel. `inf` keeps an input out of it.
    ridge
        λ for that kernel. It pins the same model, with its scales chosen first if they are not given.
    centres
        The most Nyström centres in one kernel.
    floor : one value, or one for each state
        κ, the least diffusion. By default it is negligible.
    sensor_noise : one value, or one for each state
        The standard deviation of measurement noise on tracked paths; by default it is estimated.
    executor : a `concurrent.futures.Executor` or a Dask `Client`
        Where the passes over all the data run.
    device : "cpu" or "cuda"
    **strong_options
        For `method="strong"`: frame, bandwidth, time_bandwidth, time_ridge, points and sampling.
    """
    check_choice("method", method, get_args(Method))
    settings = Settings(
        diffusion,
        constraint,
        kernel,
        length_scales,
        ridge,
        centres,
        floor,
        sensor_noise,
        hidden,
        time_dependent,
    )
    _check_options(strong_options, method)
    device_namespace(device)
    experiments, shards = _sorted_out(runs)
    if method in ("weak", "strong") and shards:
        raise ValueError(f'method="{method}" needs whole snapshots; use sdefit.read in place of sdefit.scan')
    if method == "strong" and device != "cpu":
        raise ValueError('method="strong" runs on the CPU; leave out device=, or use method="auto"')
    # SciPy's solvers are most of the import time, so they load with the first fit.
    from sdefit.estimators.learning import learn

    with serial_blas():
        return learn(experiments, shards, method, settings, StrongOptions(**strong_options), executor, device)


def _check_options(options: Mapping[str, Any], method: Method) -> None:
    known = [field.name for field in fields(StrongOptions)]
    for name in options:
        if name not in known:
            raise ValueError(f"fit has no option {name!r}; see help(sdefit.fit) for those that it has")
        if method != "strong":
            raise ValueError(f'{name} belongs to the strong form; pass method="strong", or leave it out')


def _sorted_out(runs: Any) -> tuple[list[Experiment], list[Shard]]:
    sources = list(runs) if isinstance(runs, Iterable) and not isinstance(runs, str) else [runs]
    shards = [source for source in sources if isinstance(source, Shard)]
    others = [source for source in sources if not isinstance(source, Shard)]
    return (as_experiments(others) if others or not shards else []), shards
