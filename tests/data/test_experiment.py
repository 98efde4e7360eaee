import pickle

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from sdefit import Experiment, Names, Sampled
from sdefit.data.experiment import as_experiments

TIMES = [0, 1, 3]
from_paths, from_snapshots = Experiment.from_paths, Experiment.from_snapshots


@pytest.mark.parametrize(
    ("shape", "expected"),
    [((3,), (1, 3, 1)), ((3, 2), (1, 3, 2)), ((3, 3), (1, 3, 3)), ((4, 3, 2), (4, 3, 2))],
)
def test_states_are_paths_by_times_by_state(shape, expected):
    values = np.arange(np.prod(shape))
    assert_array_equal(from_paths(TIMES, values.reshape(shape)).states, values.reshape(expected))


@pytest.mark.parametrize(
    ("control", "names"),
    [
        (None, ()),
        (2, ("u",)),
        ([1, 2, 3], ("u1", "u2", "u3")),
        (np.sin, ("u",)),
        (Sampled(TIMES, [1, 2]), ("u",)),
    ],
)
def test_the_control_gives_the_number_of_channels(control, names):
    assert from_paths(TIMES, [1, 2, 3], control=control).names == Names("t", ("x",), names)


def test_samples_leave_out_partly_observed_individuals():
    states = np.ma.masked_equal([[[1, 2], [3, -1], [5, 6]], [[7, 8], [9, 10], [-1, -1]]], -1)
    samples = from_paths(TIMES, states).samples
    assert [cloud.tolist() for cloud in samples] == [[[1, 2], [7, 8]], [[9, 10]], [[5, 6]]]


def test_snapshots_have_their_own_sizes_and_survive_pickling():
    run = pickle.loads(pickle.dumps(from_snapshots(TIMES, [[1, 2], [3, np.nan, 4, 5], [6]], control=1)))
    assert not run.tracked
    assert [cloud[:, 0].tolist() for cloud in run.samples] == [[1, 2], [3, 4, 5], [6]]


def named(*state, **clock):
    return from_paths(TIMES, np.ones((3, len(state))), names=Names("t", state, **clock))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: from_paths([0, 2, 1], [1, 2, 3]), r"times\[2\] = 1 follows 2"),
        (lambda: from_paths([0, 1, 1], [1, 2, 3]), "strictly increasing"),
        (lambda: from_paths(TIMES, [1, np.inf, 3]), r"states\[1\] is inf"),
        (lambda: from_paths(TIMES, np.ones((5, 3))), r"states\[:, :, None\]"),
        (lambda: from_paths(TIMES, [[1], [2, 3], [4]]), "rectangular"),
        (lambda: from_paths(TIMES, np.ones((3, 99))), "99 states"),
        (lambda: from_paths(TIMES, [1, 2, 3], control=Sampled([0, 2], [1])), "extend the control"),
        (lambda: from_paths(TIMES, [1, 2, 3], control=Sampled(TIMES, np.ones((2, 3, 1)))), "for 2 paths"),
        (lambda: from_paths(TIMES, [1, 2, 3], names=Names("t", ("a", "b"))), "names must list 1 state"),
        (lambda: from_snapshots(TIMES, [[1], [2]]), "one array per time"),
        (lambda: from_snapshots(TIMES, [[1], [[2, 3]], [4]]), r"samples\[1\] has shape"),
        (lambda: from_snapshots(TIMES, [[1], [np.nan], [4]]), "leave out t = 1"),
        (lambda: from_snapshots(TIMES, [[1], [2], [4]]).states, "no paths"),
        (lambda: as_experiments([]), "empty"),
        (lambda: as_experiments("log.csv"), "sdefit.read"),
        (lambda: as_experiments([named("a", "b"), named("b", "a")]), "one order"),
        (lambda: as_experiments([named("a", time_unit="hours"), named("a", time_unit="days")]), "like=model"),
    ],
)
def test_bad_input_names_the_cause(call, message):
    with pytest.raises(ValueError, match=message):
        call()
