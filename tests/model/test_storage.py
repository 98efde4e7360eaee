import dataclasses
import json
import subprocess
import sys

import numpy as np
import pytest
from saved_models import random_model

import sdefit

POINTS = np.random.default_rng(1).normal(scale=3, size=(20, 2))


def assert_same(a, b):
    assert type(a) is type(b)
    if dataclasses.is_dataclass(a):
        for field in dataclasses.fields(a):
            if field.name != "settings":
                assert_same(getattr(a, field.name), getattr(b, field.name))
    elif isinstance(a, tuple):
        for pair in zip(a, b, strict=True):
            assert_same(*pair)
    else:
        np.testing.assert_array_equal(a, b, strict=True)


@pytest.fixture
def saved(tmp_path):
    random_model().save(tmp_path / "model.npz")
    return tmp_path / "model.npz"


def rewrite(path, edit_header=None, **changes):
    with np.load(path) as archive:
        arrays = dict(archive)
    header = json.loads(bytes(arrays["header"])) | (edit_header or {})
    arrays |= {"header": np.frombuffer(json.dumps(header).encode(), np.uint8), **changes}
    np.savez(path, **{name: array for name, array in arrays.items() if array is not None})


@pytest.mark.parametrize(("products", "kernel"), [(False, "gaussian"), (True, "matern")])
def test_every_field_comes_back_from_exactly_the_path_given(tmp_path, products, kernel):
    model = random_model(products=products, kernel=kernel)
    model.save(tmp_path / "model.v2")
    assert [file.name for file in tmp_path.iterdir()] == ["model.v2"]
    loaded = sdefit.load(tmp_path / "model.v2")
    assert_same(model, loaded)
    assert loaded.record.settings == {
        "length_scales": {"t": np.inf, "θ": 0.5},
        "ridge": 1e-6,
        "floor": [1, 1],
    }


def test_a_fresh_process_predicts_the_same_bits_and_loads_no_table_library(saved):
    script = (
        "import sys, json, sdefit; m = sdefit.load(sys.argv[1]); x = json.loads(sys.argv[2]);"
        "b, a = m.drift(.3, x, 1), m.diffusion(.3, x, 1);"
        "print(json.dumps([b.tolist(), a.tolist(), 'polars' in sys.modules]))"
    )
    printed = subprocess.check_output([sys.executable, "-c", script, saved, json.dumps(POINTS.tolist())])
    model = random_model()
    expected = [model.drift(0.3, POINTS, 1).tolist(), model.diffusion(0.3, POINTS, 1).tolist(), False]
    assert json.loads(printed) == expected


def test_the_header_is_strict_json(saved):
    with np.load(saved) as archive:
        header = json.loads(bytes(archive["header"]), parse_constant=pytest.fail)
    assert (header["format"], header["version"]) == ("sdefit-model", 2)


def test_a_failed_save_keeps_the_old_file(saved):
    before = saved.read_bytes()
    with pytest.raises(ValueError, match="pickle"):
        dataclasses.replace(random_model(), support=np.array([object()])).save(saved)
    assert saved.read_bytes() == before
    assert list(saved.parent.iterdir()) == [saved]


def test_missing_and_foreign_files(tmp_path):
    with pytest.raises(ValueError, match="no model file"):
        sdefit.load(tmp_path / "absent.npz")
    (tmp_path / "log.csv").write_text("t,x\n0,1\n")
    np.savez(tmp_path / "other.npz", header=np.arange(3))
    np.save(tmp_path / "array.npy", np.arange(3))
    for name in ("log.csv", "other.npz", "array.npy"):
        with pytest.raises(ValueError, match="not an sdefit model"):
            sdefit.load(tmp_path / name)


def test_a_newer_file_asks_for_an_upgrade(saved):
    rewrite(saved, {"version": 3}, floor=None)
    with pytest.raises(ValueError, match=r"version 3.*upgrade sdefit"):
        sdefit.load(saved)


def test_truncation_anywhere_is_reported(saved):
    whole = saved.read_bytes()
    for length in (0, 2, *range(10, len(whole), 997), len(whole) - 1):
        saved.write_bytes(whole[:length])
        with pytest.raises(ValueError, match="truncated or damaged"):
            sdefit.load(saved)


def test_a_changed_byte_is_an_error_or_harmless(saved):
    whole, model, errors = saved.read_bytes(), random_model(), 0
    for at in range(0, len(whole), 61):
        saved.write_bytes(whole[:at] + bytes([whole[at] ^ 0x55]) + whole[at + 1 :])
        try:
            loaded = sdefit.load(saved)
        except ValueError as error:
            errors += str(saved) in str(error)
        else:
            assert_same(model, loaded)
    assert errors > 0.7 * len(whole) / 61


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"floor": None}, "no entry 'floor'"),
        ({"floor": np.ones(3)}, "floor has shape"),
        ({"floor": np.array([1, np.nan])}, "finite"),
        ({"floor": np.array([{}, {}])}, "pickle"),
        ({"drift.monomials": np.full((3, 3), 9)}, "monomials"),
        ({"edit_header": {"drift": {"kernel": "cubic"}}}, "cubic"),
    ],
)
def test_parts_that_do_not_fit_are_named(saved, changes, cause):
    rewrite(saved, **changes)
    with pytest.raises(ValueError, match=f"damaged.*{cause}"):
        sdefit.load(saved)
