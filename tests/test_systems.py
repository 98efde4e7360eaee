import pickle

import numpy as np
import pytest

from sdefit import systems


@pytest.mark.parametrize("kind", [{}, {"snapshots": True}, {"fresh": True}])
def test_ou_has_the_law_of_eq_59(kind):
    (run,) = systems.OU.experiments(n_paths=4000, n_times=5, rng=0, **kind)
    assert run.tracked == (not kind)
    means, variances = np.array([(cloud.mean(), cloud.var()) for cloud in run.samples]).T
    np.testing.assert_allclose(means, 2.5 - 2 * np.exp(-run.times / 2), atol=0.02)
    np.testing.assert_allclose(variances, 0.125, rtol=0.08)


def test_a_straight_dubins_car_has_speed_two():
    run = systems.CONTROLLED_DUBINS.experiment(systems.arc(0), n_paths=4000, n_times=3, rng=0)
    np.testing.assert_allclose(run.states[:, -1].mean(0), [20, 0], atol=0.06)
    np.testing.assert_allclose(run.states[:, -1].var(0), 0.25 + 0.9, rtol=0.08)


@pytest.mark.parametrize("name", systems.SYSTEMS)
def test_a_seed_fixes_the_data_also_after_pickling(name):
    system = systems.SYSTEMS[name]
    first, second = (
        copy.experiments(n_controls=2, n_paths=7, n_times=4, rng=1)
        for copy in (system, pickle.loads(pickle.dumps(system)))
    )
    assert first[1].states.shape == (7, 4, len(system.initial_mean))
    np.testing.assert_array_equal(first[1].states, second[1].states)
    assert not np.array_equal(first[0].states, first[1].states)


def test_a_missing_control_is_refused():
    with pytest.raises(ValueError, match="needs a control"):
        systems.CONTROLLED_OU.experiment()
    with pytest.raises(ValueError, match="n_paths must be a positive whole number"):
        systems.OU.experiments(n_paths=1e3)
