"""Which pictures a report shows, each as an SVG image that carries everything it needs."""

import base64
import io
import itertools
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

import matplotlib.style
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from sdefit.compute.arrays import Seed, evenly
from sdefit.compute.progress import announce
from sdefit.data.controls import Constant
from sdefit.data.domain import state_input
from sdefit.data.experiment import Experiment
from sdefit.model.stepping import DivergenceError
from sdefit.reporting.curves import Coefficient, draw_flow, draw_memory
from sdefit.reporting.diagnosis import Examination
from sdefit.reporting.dynamics import Dynamics
from sdefit.reporting.fans import Fan
from sdefit.reporting.pieces import can_forecast, grouped, size
from sdefit.reporting.wording import duration

_MOST_FANS, _MOST_CONTROLS = 4, 3
_FAN_PANELS = 12
_CURVE_PANELS = 6
_STYLE = {
    "axes.edgecolor": "#c3c9d4",
    "axes.formatter.limits": (-3, 5),
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.labelcolor": "#1f2430",
    "axes.spines.right": False,
    "axes.spines.top": False,
    "font.size": 9.5,
    "grid.color": "#eef0f4",
    "svg.fonttype": "none",  # the browser then draws names in any script
    "svg.hashsalt": "sdefit",
    "xtick.color": "#5b6474",
    "ytick.color": "#5b6474",
}


@dataclass(frozen=True)
class Panel:
    """`source` is a data URL."""

    description: str
    source: str
    wide: bool


@dataclass(frozen=True)
class Gallery:
    title: str
    remark: str
    panels: list[Panel]


@contextmanager
def house_style() -> Iterator[None]:
    """Draw the same whatever the user's settings are, and restore them afterwards."""
    with matplotlib.style.context(["default", _STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from font")
        yield


def panel(description: str, draw: Callable[[Axes], object], *, wide: bool = False) -> Panel:
    # Margins are set by hand, as a layout engine would draw everything twice.
    width = 7.8 if wide else 3.8
    figure, image = Figure((width, 2.7)), io.BytesIO()
    ax = figure.add_subplot()
    figure.subplots_adjust(left=0.72 / width, right=1 - 0.12 / width, bottom=0.18, top=0.93)
    draw(ax)
    if len(figure.axes) > 1:  # room for a colour bar's labels
        figure.subplots_adjust(right=1 - 0.45 / width)
    if ax.get_xscale() == "linear":
        ax.locator_params(nbins=9 if wide else 5)
    if (labels := ax.yaxis.get_tightbbox()) and (overhang := 3 - labels.x0) > 0:
        figure.subplots_adjust(left=min(figure.subplotpars.left + overhang / figure.bbox.width, 0.4))
    figure.savefig(image, format="svg", dpi=160, metadata={"Date": None})
    return Panel(
        description, f"data:image/svg+xml;base64,{base64.b64encode(image.getvalue()).decode()}", wide
    )


def forecast_galleries(examination: Examination, rng: Seed) -> list[Gallery]:
    """A few experiments, with the worst forecast among them."""
    score, n = examination.diagnosis.score, len(examination.dynamics.measured.state)
    if score is None:
        return []
    groups = {group[0].label: group for group in grouped([r for r in examination.tests if can_forecast(r)])}
    scored = sorted(score.experiments, key=lambda row: -np.nan_to_num(row.law_distance))
    labels = [row.label for row in scored if row.label in groups] or list(groups)
    count = int(np.clip(_FAN_PANELS // n, 1, _MOST_FANS))
    worst, chosen = labels[0], {labels[0], *evenly(labels[1:], count - 1)}
    galleries = []
    for done, label in enumerate(label for label in groups if label in chosen):
        announce("drawing the forecasts", done / len(chosen))
        remark = "the worst of those scored" if label == worst and len(scored) > 1 else ""
        galleries.append(_fan_gallery(examination.forecaster, max(groups[label], key=size), remark, rng))
    return galleries


def _fan_gallery(dynamics: Dynamics, run: Experiment, remark: str, rng: Seed) -> Gallery:
    names, title = dynamics.names, f"Experiment {run.label}" if run.label.startswith("#") else run.label
    try:
        fan = Fan.of(dynamics, run, rng)
    except DivergenceError as error:
        return Gallery(title, str(error), [])
    remarks = [remark]
    if isinstance(run.control, Constant):
        remarks += [
            f"{name} = {value:g}" for name, value in zip(names.control, run.control.value, strict=True)
        ]
    if len(fan.parts) > 1:
        remarks.append(
            f"the forecast restarts from the data every {duration(np.ptp(fan.parts[0].times), names)}"
        )
    return Gallery(title, " · ".join(filter(None, remarks)), _fan_panels(fan))


def _fan_panels(fan: Fan) -> list[Panel]:
    """A wide forecast shares its row with a control or, once those run out, with its distribution."""
    names, n = fan.names, len(fan.names.state)
    controls = [
        panel(f"Control {name}", partial(fan.draw_control, channel=i))
        for i, name in enumerate(names.control[:_MOST_CONTROLS] if fan.has_control else ())
    ]
    panels, wide = [], n == 1 or (n == 2 and fan.is_record)
    for i, name in enumerate(names.state):
        panels.append(panel(f"Forecast of {name} against the data", partial(fan.draw, state=i), wide=wide))
        if wide and controls:
            panels.append(controls.pop(0))
        elif wide:
            panels.append(panel(f"Distribution of {name}", partial(fan.draw_distribution, state=i)))
    return panels + controls


def drift_panels(dynamics: Dynamics) -> list[Panel]:
    drifts = [Coefficient(dynamics, (i,)) for i in range(len(dynamics.names.state))]
    panels = _curve_panels(drifts)
    if len(drifts) == 2 and any({state_input(0), state_input(1)} & set(drift.inputs) for drift in drifts):
        panels.append(panel("The drift as arrows", partial(draw_flow, dynamics=dynamics, states=(0, 1))))
    return panels


def diffusion_entries(dynamics: Dynamics) -> list[Coefficient]:
    """The diagonal, then the entries above it that are not zero, the strongest correlations first."""
    sizes = np.abs(dynamics.diffusion(dynamics.inputs)).mean(2)
    shared = sizes / (np.sqrt(np.outer(sizes.diagonal(), sizes.diagonal())) + 1e-300)
    pairs = [(i, j) for i, j in itertools.combinations(range(len(sizes)), 2) if shared[i, j] > 1e-6]
    strongest = sorted(pairs, key=lambda pair: -shared[pair])[:_CURVE_PANELS]
    return [Coefficient(dynamics, entry) for entry in [*((i, i) for i in range(len(sizes))), *strongest]]


def diffusion_panels(entries: list[Coefficient]) -> list[Panel]:
    """Constant entries are left to a table, unless there are few."""
    drawn = [entry for entry in entries if entry.inputs or (entry.is_variance and len(entries) <= 3)]
    maps = [entry for entry in drawn if len(entries) <= 3 and len(entry.inputs) > 1]
    return _curve_panels(drawn, most=1 if maps else 2) + [
        panel(f"Map of the {e.title}", partial(e.draw_map, plane=(min(e.inputs[:2]), max(e.inputs[:2]))))
        for e in maps
    ]


def _curve_panels(coefficients: list[Coefficient], most: int = 3) -> list[Panel]:
    each = int(np.clip(_CURVE_PANELS // max(len(coefficients), 1), 1, most))
    return [
        panel(f"The {coefficient.title}", partial(coefficient.draw, against=against))
        for coefficient in coefficients
        for against in [*coefficient.inputs[:each]] or [state_input(coefficient.entry[0])]
    ]


def memory_panels(examination: Examination) -> list[Panel]:
    echoes = examination.residuals.echoes if examination.residuals else []
    draw = partial(draw_memory, echoes=echoes, names=examination.dynamics.measured)
    return [panel("Memory in the model's errors", draw, wide=True)] if len(echoes) > 1 else []
