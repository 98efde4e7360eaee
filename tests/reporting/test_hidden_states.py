"""Diagnostics of models with hidden states and delays."""

from dataclasses import replace

import numpy as np
import pytest
from lags import linear, logged, two_lags
from matplotlib.figure import Figure

import sdefit

TRUE = two_lags(0.33, noise=(0.002, 0.2), sensor=0.02)


@pytest.mark.parametrize(
    "model", [TRUE, linear([[-1]], [[1]], [0.01], delays=[0.55])], ids=["hidden", "delay"]
)
def test_a_record_that_the_model_explains_raises_no_alarm(model):
    diagnosis = sdefit.diagnose(model, logged(model, rows=3000)[0])
    assert diagnosis["hidden state"].level == "good"
    assert diagnosis.basis == "held-out"
    assert not any(finding.alarming for finding in diagnosis), diagnosis


def test_a_state_too_few_is_found_in_the_innovations():
    truth = linear(
        [[-1, 1, 1], [0, -2, 0], [0, 0, -0.2]],
        [[0], [2], [0]],
        [0.002, 0.2, 0.1],
        n_hidden=2,
        delays=[0.33],
        sensor=0.02,
    )
    finding = sdefit.diagnose(TRUE, logged(truth, rows=3000)[0])["hidden state"]
    assert finding.level == "caution"
    assert "another hidden state" in finding.sentence
    assert "hidden=2" in finding.remedy


def test_training_data_is_recognised_by_its_readings(tmp_path):
    run = logged(TRUE, rows=300)[0]
    readings = np.vstack([run.times, run.states[0].T, run.control.values.T])
    replace(TRUE, readings=readings, record=replace(TRUE.record, n_observations=299)).save(tmp_path / "model")
    model = sdefit.load(tmp_path / "model")
    assert sdefit.diagnose(model, run).basis == "training"
    assert sdefit.diagnose(model, logged(TRUE, rows=300, seed=1)[0]).basis == "held-out"
    assert sdefit.diagnose(replace(model, readings=None), run).basis == "unknown"


def test_the_report_and_the_plots_name_what_is_hidden(tmp_path):
    run = logged(TRUE, rows=300)[0]
    TRUE.report(run, tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    for words in ("Hidden states: h1.", "<td>hidden state</td>", "control, delayed by 0.33", "drift of h1"):
        assert words in page
    line = sdefit.plots.drift(TRUE, "h1", against="h1", ax=Figure().subplots()).lines[0]
    assert np.polyfit(*line.get_data(), 1)[0] == pytest.approx(-2)
    with pytest.raises(ValueError, match="state"):
        sdefit.plots.forecast(TRUE, run, "h1", ax=Figure().subplots())
