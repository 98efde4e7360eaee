import base64
import subprocess
import sys
from dataclasses import replace
from html.parser import HTMLParser
from pathlib import Path
from xml.etree import ElementTree

import matplotlib as mpl
import numpy as np
import pytest
from handmade import random_model
from linear_records import OSCILLATOR, RELAXATION, driven, fit_linear, follower, record, snapshots, stationary
from matplotlib.figure import Figure
from numpy.testing import assert_allclose

import sdefit
from sdefit import plots
from sdefit.cli import main


class Page(HTMLParser):
    """A report's elements and text, and the text inside each of its pictures."""

    def __init__(self, path):
        super().__init__()
        self.elements, self.text = [], ""
        self.feed(Path(path).read_text(encoding="utf-8"))
        images = [attributes["src"].split(",")[1] for tag, attributes in self.elements if tag == "img"]
        self.pictures = ["\n".join(ElementTree.fromstring(base64.b64decode(i)).itertext()) for i in images]
        self.sections = [attributes["id"] for tag, attributes in self.elements if tag == "section"]

    def handle_starttag(self, tag, attributes):
        self.elements.append((tag, dict(attributes)))

    def handle_data(self, text):
        self.text += text


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def model():
    return fit_linear(driven([-1.0, 0.0, 1.0], paths=300))


@pytest.fixture
def ax():
    return Figure().add_subplot()


def test_the_page_stands_alone_with_the_verdict_first(model):
    runs = driven([0.5], seed=1)
    diagnosis = model.report(runs, "report.html")
    page = Page("report.html")
    assert diagnosis.findings == sdefit.diagnose(model, runs).findings
    assert page.sections == ["verdict", "forecasts", "drift", "diffusion", "memory", "settings"]
    assert all(words in page.text for words in (diagnosis.verdict, *(f.sentence for f in diagnosis)))
    links = [
        value
        for _, attributes in page.elements
        for key, value in attributes.items()
        if key in ("src", "href")
    ]
    assert all(link.startswith("data:") for link in links)


@pytest.mark.parametrize(("n", "kind"), [(1, snapshots), (2, lambda run: run), (6, lambda run: run)])
def test_every_state_is_drawn_in_any_dimension(n, kind):
    model = random_model(n=n, diffusion="full" if n == 2 else "diagonal")
    run = model.simulate(np.zeros(n), np.arange(11) / 10, control=0.5, n_paths=40, rng=0)
    model.report(kind(run), "report.html")
    labels = {line.strip() for picture in Page("report.html").pictures for line in picture.splitlines()}
    assert {
        f"{prefix}{x}" for x in model.names.state for prefix in ("", "drift of ", "diffusion of ")
    } <= labels


def test_names_stay_text_and_settings_are_left_alone():
    names = sdefit.Names("$\\bad$", ("<script>x</script>", '_"&温度\x1b'), ("$u_{$",))
    model = replace(random_model(), names=names)
    run = model.simulate([0, 0], np.arange(21) / 10, control=np.sin, n_paths=30, rng=0)
    with mpl.rc_context({"text.usetex": True, "lines.linewidth": 9}):
        before = repr(mpl.rcParams)
        model.report(replace(run, label="<blink>{{ 1 + 1 }}"), "report.html")
        assert repr(mpl.rcParams) == before
    page = Page("report.html")
    assert not {"script", "blink"} & {tag for tag, _ in page.elements}
    assert all(name in page.text for name in (*names.inputs, "<blink>{{ 1 + 1 }}"))
    assert all(name.rstrip("\x1b") in "".join(page.pictures) for name in names.inputs)


def test_without_runs_there_are_no_forecasts(model):
    assert model.report().basis == "none"
    assert Page("report.html").sections == ["verdict", "drift", "diffusion", "settings"]


def test_a_handwritten_model_is_called_with_one_time():
    truth = sdefit.SDE(lambda t, x, u: np.sin(t) - x, lambda t, x, u: [[0.25]])
    assert truth.report(truth.simulate([0.0], np.arange(31) / 10, n_paths=200, rng=0)).level == "good"


def test_many_ragged_experiments_are_pooled(model):
    states = driven([0.5], paths=300, rows=12, seed=1)[0].states.copy()
    states[np.random.default_rng(0).random(states.shape) < 0.2] = np.nan
    diagnosis = model.report([record(path[None], 0.1, control=0.5) for path in states])
    assert "64 of 300 experiments" in diagnosis["forecast error"].sentence
    assert diagnosis.level == "good"


def test_a_failed_report_leaves_the_old_one(model):
    Path("report.html").write_text("old")
    with pytest.raises(ValueError, match="were expected"):
        model.report(record(np.zeros((1, 9, 2)), 1.0))
    with pytest.raises(ValueError, match=r"must end in \.html"):
        model.report(path="data.csv")
    with pytest.raises(ValueError, match="pass path="):
        model.report("report.html")
    assert [(file.name, file.read_text()) for file in Path().iterdir()] == [("report.html", "old")]


def test_the_fan_has_the_closed_forms_quantiles(ax):
    assert plots.forecast(follower(), driven([1.0]), ax=ax) is ax
    times, median = ax.lines[0].get_data()
    assert_allclose(median, 1 - np.exp(-times), atol=0.04)
    edge = ax.collections[0].get_paths()[0].vertices
    assert_allclose(np.ptp(edge[edge[:, 0] == 3, 1]), 2 * 1.645 * 0.125**0.5, rtol=0.08)


def test_the_fan_restarts_on_a_long_record(ax):
    run = record(stationary(RELAXATION, 0.05, 5000), 0.05)
    plots.forecast(fit_linear(run), run, ax=ax)
    spans = [np.ptp(band.get_paths()[0].vertices[:, 0]) for band in ax.collections]
    assert len(spans) == 16
    assert_allclose(spans, 2, rtol=0.3)


def test_drift_curves_are_true_and_end_with_the_data(model, ax):
    plots.drift(model, "x", against="x", ax=ax)
    for line, band, u in zip(ax.lines, ax.collections, (-1, 0, 1), strict=False):
        x, drift = line.get_data()
        assert_allclose(drift, u - x, atol=0.1)
        seen = model.support[1, np.isclose(model.support[2], u)]
        assert seen.min() <= x.min() < x.max() <= seen.max()
        assert 0 < band.get_paths()[0].vertices[:, 1].max() - drift.max() < 0.15
    assert len(ax.collections) == 3
    drawn = np.array([line.get_xdata() for line in ax.lines[:3]])
    assert_allclose(ax.dataLim.intervalx, [drawn.min(), drawn.max()])


def test_the_diffusion_band_is_as_wide_as_the_sampling_error(model, ax):
    plots.diffusion(model, ax=ax)
    assert_allclose(ax.lines[0].get_ydata(), 0.25, rtol=0.03)
    width = np.ptp(ax.collections[0].get_paths()[0].vertices[:, 1])
    assert_allclose(width, 2 * 1.645 * 0.25 * (2 / 27_000) ** 0.5, rtol=0.3)


def test_plots_in_the_plane(ax):
    run = record(stationary(OSCILLATOR, 0.1, 50, paths=100), 0.1)
    model = fit_linear(run)
    (arrows,) = plots.flow(model, ax=ax).collections
    assert_allclose([arrows.U, arrows.V], np.array(OSCILLATOR[0]) @ [arrows.X, arrows.Y], atol=0.25)
    cells = plots.diffusion_map(model, "x2", ax=ax).collections[-1]
    assert_allclose(cells.get_array(), 0.25, rtol=0.1)
    assert np.abs(plots.memory(model, run, ax=Figure().add_subplot()).lines[1].get_ydata()[0]) < 0.08


def test_the_histograms_are_densities(model, ax):
    for stairs in plots.distribution(model, driven([0.5]), ax=ax).patches:
        heights, edges, _ = stairs.get_data()
        assert_allclose(heights @ np.diff(edges), 1, atol=0.03)


def test_a_state_that_moves_only_by_rounding_has_a_histogram(ax):
    still, run = (
        follower(rate=0.0, variance=0.0),
        record(np.resize([0.3, 0.1 + 0.2], (1, 30, 1)), 1.0, control=0),
    )
    for stairs in plots.distribution(still, run, ax=ax).patches:
        heights, edges, _ = stairs.get_data()
        assert_allclose(heights @ np.diff(edges), 1)


def test_labels_tell_apart_values_that_share_an_offset(ax):
    runs = [
        sdefit.Experiment.from_paths(run.times + 2021.5, run.states + 101_325, control=u)
        for u, run in zip((101_324, 101_325, 101_326), driven([-1, 0, 1]), strict=True)
    ]
    model = fit_linear(runs)
    levels = plots.drift(model, against="x", ax=ax).get_legend().get_texts()
    assert [text.get_text() for text in levels] == ["101324", "101325", "101326"]
    assert plots.distribution(model, runs[0], ax=ax).get_xlabel() == "x at t = 2024.5"
    assert "u from 101324 to 101326" in sdefit.diagnose(model)["controls"].sentence


def test_a_handwritten_model_need_only_be_defined_on_the_data(ax):
    cone = sdefit.SDE(
        lambda t, x, u: -x, lambda t, x, u: np.sqrt(x[:, 1] - x[:, 0])[:, None, None] * np.eye(2)
    )
    states = np.sort(np.random.default_rng(0).normal(size=(20, 10, 2)), axis=2)
    assert len(plots.diffusion(cone, runs=record(states, 0.1), ax=ax).get_legend().get_texts()) == 3
    with pytest.raises(ValueError, match=r"not finite at t = 0, x1 = 2, x2 = 1"):
        plots.drift(cone, runs=record(np.array([[[2.0, 1.0], [0.0, 1.0]]]), 0.1), ax=ax)


def test_plots_name_the_choices(model, ax):
    with pytest.raises(ValueError, match=r"state='y' is not one of \['x'\]"):
        plots.drift(model, "y", ax=ax)
    with pytest.raises(ValueError, match=r"state=0\.0 is not one of"):
        plots.forecast(model, driven([0]), 0.0, ax=ax)
    with pytest.raises(ValueError, match="two different states"):
        plots.flow(model, 0, ax=ax)
    with pytest.raises(ValueError, match="not an SDE"):
        plots.drift("model.npz", ax=ax)
    with pytest.raises(ValueError, match="pick one"):
        plots.forecast(model, driven([0, 1]), ax=ax)


def test_plots_load_on_first_use_and_a_report_never_loads_pyplot(model):
    model.save("model.npz")
    script = (
        "import sys, sdefit; assert not {'matplotlib', 'jinja2'} & set(sys.modules); sdefit.plots.drift; "
        "sdefit.load('model.npz').report(); assert 'matplotlib.pyplot' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


def command(line):
    return main(line.split())


def test_fit_warns_and_report_judges_from_the_command_line(capsys):
    position = stationary(OSCILLATOR, 0.1, 1200)[0, :, 0]
    table = np.column_stack([np.arange(1200) / 10, position, np.full(1200, 2)])
    np.savetxt("log.csv", table, delimiter=",", header="t,x,valve", comments="")
    assert command("fit log.csv --time t --state x --control valve --hidden 0 -o model.npz") == 0
    printed = " ".join(capsys.readouterr().out.split())
    assert printed.index("method:") < printed.index("hidden state") < printed.index("valve (always 2) never")
    assert command("report model.npz log.csv --refit -o page.html") == 0
    assert capsys.readouterr().out.splitlines()[0] in Page("page.html").text
    assert "second fit" in Page("page.html").text
    assert command("report model.npz log.csv -o log.csv") == 1
    assert "would overwrite" in capsys.readouterr().err


def test_the_demo_passes_its_own_report(capsys):
    assert main(["demo"]) == 0
    assert sorted(file.name for file in Path().iterdir()) == ["sdefit-demo.html", "sdefit-demo.png"]
    assert "Verdict: Passed" in Page("sdefit-demo.html").text
    assert Path("sdefit-demo.png").read_bytes().startswith(b"\x89PNG")
