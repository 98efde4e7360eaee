"""The report: one HTML file that needs nothing else."""

import os
from collections.abc import Iterable
from importlib.metadata import version
from typing import Any

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined

from sdefit.compute.arrays import Seed
from sdefit.compute.files import PathLike, replacing
from sdefit.compute.progress import announce
from sdefit.data.domain import in_input_order
from sdefit.data.experiment import Experiment
from sdefit.model.learned import LearnedSDE
from sdefit.model.sde import SDE
from sdefit.reporting import panels
from sdefit.reporting.curves import Coefficient
from sdefit.reporting.diagnosis import examine
from sdefit.reporting.dynamics import Dynamics
from sdefit.reporting.findings import Diagnosis
from sdefit.reporting.wording import duration, input_range

SUFFIXES = (".html", ".htm")


def write_report(
    model: SDE, runs: Experiment | Iterable[Experiment] | None, path: PathLike, refit: bool, rng: Seed
) -> Diagnosis:
    if isinstance(runs, str | os.PathLike):
        raise ValueError(
            "runs must be experiments, as from sdefit.read; for a report without any, pass path="
        )
    with replacing(path) as scratch:
        if scratch.suffix.lower() not in SUFFIXES:
            raise ValueError(f"the report's path {path} must end in {' or '.join(SUFFIXES)}")
        examination = examine(model, runs, refit, rng)
        dynamics, diagnosis = examination.dynamics, examination.diagnosis
        record = model.record if isinstance(model, LearnedSDE) else None
        entries = panels.diffusion_entries(dynamics)
        with panels.house_style():
            forecasts = panels.forecast_galleries(examination, rng)
            announce("drawing the drift and the diffusion")
            pictures = {
                "drift": panels.drift_panels(dynamics),
                "diffusion": panels.diffusion_panels(entries),
                "memory": panels.memory_panels(examination),
            }
        templates = Environment(
            loader=PackageLoader("sdefit.reporting", "templates"),
            autoescape=True,
            undefined=StrictUndefined,
            trim_blocks=True,
            lstrip_blocks=True,
        )
        page = templates.get_template("report.html").render(
            names=dynamics.measured,
            record=record,
            unseen=record.unseen(dynamics.measured) if record else [],
            diagnosis=diagnosis,
            forecasts=forecasts,
            constants=[_constant_row(entry) for entry in entries if not entry.inputs],
            inputs=_input_rows(dynamics),
            settings=_settings(model) if isinstance(model, LearnedSDE) else {},
            terms=[(name, ", ".join(terms)) for name, terms in record.terms.items()] if record else [],
            version=version("sdefit"),
            **pictures,
        )
        scratch.write_text(page, encoding="utf-8", errors="replace")
    return diagnosis


def _constant_row(entry: Coefficient) -> list[str]:
    point = entry.dynamics.inputs[:, :1]
    value, (low, high) = entry(point)[0], entry.band(point)[:, 0]
    interval = f"{low:.3g} to {high:.3g}" if high - low > 1e-9 * abs(value) else ""
    return [entry.title, f"{value:.3g}", interval, f"{value**0.5:.3g}" if entry.is_variance else ""]


def _input_rows(dynamics: Dynamics) -> list[list[str]]:
    model, names = dynamics.model, dynamics.names
    domain = model.domain if isinstance(model, LearnedSDE) else dynamics.domain
    states = ["state"] * len(dynamics.measured.state) + ["hidden state"] * model.n_hidden
    lags = np.resize(model.delays, len(names.control))
    controls = [f"control, delayed by {duration(lag, names)}" if lag else "control" for lag in lags]
    roles = in_input_order("time", states, controls)
    noise = np.zeros(domain.size)
    noise[domain.states] = model.full.sensor_noise
    return [
        [name, roles[i], input_range(domain, i), f"± {noise[i]:.3g}" if noise[i] else ""]
        for i, name in enumerate(names.inputs)
    ]


def _settings(model: LearnedSDE) -> dict[str, str]:
    record, names = model.record, model.full.names
    settings = {"method": record.method, **record.settings, "diffusion": record.diffusion}
    for name, kind in (("length_scales", "inputs"), ("floor", "state")):
        if isinstance(settings.get(name), list):
            columns = getattr(names, kind)
            columns = columns if len(columns) == len(settings[name]) else getattr(model.names, kind)
            settings[name] = dict(zip(columns, settings[name], strict=False))
    return {name: _in_words(value) for name, value in settings.items() if value is not None}


def _in_words(value: Any) -> str:
    if isinstance(value, dict):
        return ", ".join(f"{name}: {_in_words(item)}" for name, item in value.items())
    if isinstance(value, list | tuple | np.ndarray):
        return ", ".join(map(_in_words, value))
    return f"{value:.3g}".replace("inf", "∞") if isinstance(value, float) else str(value)
