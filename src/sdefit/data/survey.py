"""Where the snapshots of some experiments lie, among the inputs `(t, x, u)`."""

from collections.abc import Sequence

import numpy as np

from sdefit.compute.arrays import Array
from sdefit.data.controls import OpenLoop
from sdefit.data.domain import Domain, stack_inputs
from sdefit.data.experiment import Experiment

_SUPPORT = 2000


def survey(runs: Sequence[Experiment]) -> tuple[Domain, Array]:
    """The domain of the data, and a sample (D, P) of its inputs."""
    rng, typical, extreme = np.random.default_rng(0), [], []
    each = -(-_SUPPORT // sum(len(run.times) for run in runs))
    for run in runs:
        for t, cloud in zip(run.times.tolist(), run.samples, strict=True):
            if len(cloud):
                x = cloud[np.r_[rng.integers(len(cloud), size=each), cloud.argmin(0), cloud.argmax(0)]]
                z = stack_inputs(t, x.T, run.control.at(t, x).T)
                typical.append(z[:, :each])
                extreme.append(z[:, each:])
        if isinstance(run.control, OpenLoop):  # it may do more between the snapshots than at them
            u = run.control.step_means(run.times)[0].T
            extreme.append(stack_inputs(run.times[:-1], np.tile(x[:1].T, u.shape[1]), u))
    sample, n = np.hstack(typical), runs[0].n_states
    whole = Domain.around(np.hstack([sample, *extreme]), n)
    return whole, rng.permutation(sample, axis=1)[:, :_SUPPORT]
