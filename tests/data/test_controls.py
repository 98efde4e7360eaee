import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from sdefit import Feedback, Sampled
from sdefit.data.controls import as_control


def test_a_held_value_acts_from_its_own_time_until_the_next():
    for values in ([1, 5, 9], [1, 5]):
        assert_array_equal(Sampled([0, 1, 3], values)([0, 0.99, 1, 2.9])[:, 0], [1, 1, 5, 5])
    assert Sampled([0, 1, 3], [1, 5])(3.0) == 5


def test_rounding_does_not_select_the_value_before():
    assert Sampled([0, 0.1 + 0.2, 1], [1, 2])(0.3) == 2


def test_linear_hold_interpolates_each_channel():
    control = Sampled([0, 1, 3], [[0, 10], [2, 10], [0, 20]], hold="linear")
    assert_allclose(control([0.5, 2, 3]), [[1, 10], [1, 15], [0, 20]])


def test_as_many_times_as_channels_keeps_time_first():
    assert_array_equal(Sampled([0, 1], [[1, 2], [3, 4]])(0.0), [1, 2])


def test_each_path_keeps_its_own_record():
    control = Sampled([0, 1], np.arange(6).reshape(3, 2, 1))
    assert control.n_paths == 3
    assert_array_equal(control.for_paths(np.array([2, 0]))(1.0), [[5], [1]])


def test_breaks_are_the_changes_inside_the_span():
    assert_array_equal(Sampled(range(6), [0, 1, 1, 2, 3, 4]).breaks(np.array([0.5, 4])), [1, 3])


def test_a_functions_jump_is_found_and_a_smooth_one_has_none():
    times = np.array([0.0, 10.0])
    assert_allclose(as_control(lambda t: np.sin(t) + (t > np.pi)).breaks(times), [np.pi], atol=1e-9)
    assert not as_control(np.sin).breaks(times).size


@settings(derandomize=True, deadline=None, max_examples=30)
@given(st.integers(0, 1000), st.sampled_from(["previous", "linear"]))
def test_step_means_match_a_fine_sum(seed, hold):
    rng = np.random.default_rng(seed)
    control = Sampled([0, *np.sort(rng.random(6)), 1], rng.normal(size=8), hold)
    fine = control((np.arange(40_000) + 0.5) / 40_000)
    assert_allclose(control.step_means(np.linspace(0, 1, 5))[0, :, 0], fine.reshape(4, -1).mean(1), atol=1e-3)


def test_feedback_of_one_channel_may_leave_out_its_axis():
    assert_array_equal(Feedback(lambda t, x: t - x[:, 0]).at(1.0, np.array([[2.0, 0], [4, 0]])), [[-1], [-3]])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Sampled([0, 1], [1, 2])(1.1), "recorded from t = 0 to 1"),
        (lambda: Sampled([0, 1, 2], [1, 2], "linear"), "one row per time"),
        (lambda: Sampled([0, 1, 2, 3], np.ones((2, 4))), "transpose"),
        (lambda: Sampled([0, 1], [1, np.nan]), r"control values\[1\] is nan"),
        (lambda: Sampled([0, 1], [1, 2], "next"), "hold must be"),
        (lambda: as_control(np.ones((5, 2))), "sdefit.Sampled"),
        (lambda: as_control(lambda t, x: x), "sdefit.Feedback"),
        (lambda: as_control(lambda t: np.nan)(2.0), "NaN at t = 2"),
        (lambda: Feedback(lambda t, x: np.ones((2, 3))).at(0.0, np.ones((3, 2))), r"shape \(3, d\)"),
    ],
)
def test_bad_controls_name_the_cause(call, message):
    with pytest.raises(ValueError, match=message):
        call()
