"""Files written by sdefit 0.1.0, beside the values that it gave for them. Never write these again."""

import json
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import sdefit

FIXTURES = Path(__file__).parents[1] / "fixtures" / "format1"
every_file = pytest.mark.parametrize("name", ["paths", "snapshots", "hard", "strong", "drawn"])


@every_file
def test_a_released_file_gives_the_released_values(name):
    model = sdefit.load(FIXTURES / f"{name}.npz")
    expected = json.loads((FIXTURES / f"{name}.json").read_text(encoding="utf-8"))
    inputs = [np.array(expected[key]) for key in "txu"]
    assert_allclose(model.drift(*inputs), expected["drift"], rtol=1e-7, atol=1e-9)
    assert_allclose(model.diffusion(*inputs), expected["diffusion"], rtol=1e-7, atol=1e-9)
    assert_array_equal(model.sensor_noise, expected["sensor_noise"])
    assert {key: getattr(model.record, key) for key in expected["record"]} == expected["record"]
    if expected["drift_interval"] is None:
        with pytest.raises(ValueError, match=r"snapshots|strong form|drawn"):
            model.drift_interval(*inputs)
    else:
        assert_allclose(model.drift_interval(*inputs), expected["drift_interval"], rtol=1e-7, atol=1e-9)


@every_file
def test_a_released_file_is_read_whole(name, tmp_path):
    sdefit.load(FIXTURES / f"{name}.npz").save(tmp_path / "again.npz")
    with np.load(FIXTURES / f"{name}.npz") as released, np.load(tmp_path / "again.npz") as again:
        for key in set(released) - {"header"}:
            assert_array_equal(again[key], released[key], strict=True, err_msg=key)
