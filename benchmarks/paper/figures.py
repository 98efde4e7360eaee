"""The paper's Figures 1 to 9 from the fits in the moving frame, and the plots of section 4."""

import io

import numpy as np
from matplotlib import colormaps
from matplotlib.figure import Figure
from measures import TAILS, slope
from PIL import Image
from rates import risk_errors

import sdefit
from sdefit.data.controls import as_control

TRUE, LEARNED = "#3b6ea5", "#d1722a"
PATHS = 100
LABELS = {"K": "controls K", "N": "points for each control N", "Q": "paths Q"}


def save(figure, path):
    """With a small palette, which makes the file a quarter of the size."""
    buffer = io.BytesIO()
    figure.savefig(buffer, dpi=90)
    Image.open(buffer).convert("RGB").quantize(64, Image.Quantize.FASTOCTREE).save(path, optimize=True)


def canvas(width, height):
    return Figure(figsize=(width, height), layout="constrained")


def draw_paths(axes, outcome, control, title=""):
    """True paths on the first of two axes, and learned ones on the second. They share their noise."""
    system, times = outcome.system, outcome.system.times()
    start, models = system.initial(PATHS, rng=0), (system.sde, outcome.models["moving"])
    axes[1].sharex(axes[0])
    axes[1].sharey(axes[0])
    for ax, model, colour, name in zip(axes, models, (TRUE, LEARNED), ("true", "learned"), strict=True):
        states = model.simulate(start, times, control=control, step=times[1] / 2, rng=0, warn=False).states
        planar = states.shape[2] == 2
        ax.plot(states[:, :, 0].T if planar else times, states[:, :, -1].T, color=colour, lw=0.5, alpha=0.35)
        ax.set(title=f"{title}{name}", xlabel="x₁" if planar else "t", ylabel="x₂" if planar else "x")


def ornstein_uhlenbeck(outcome):
    """Figures 1 to 3."""
    figure = canvas(11, 5.6)
    (true, drift, first), (estimated, diffusion, second) = figure.subplots(2, 3)
    density, model, truth = (
        sdefit.estimate_density(outcome.runs[0]),
        outcome.models["moving"],
        outcome.system.sde,
    )
    x = np.linspace(-0.75, 3.75, 200)[:, None]
    times = (0.5, 1.5, 2.5, 4.5, 9.5)
    for t, colour in zip(times, colormaps["viridis"](np.linspace(0, 0.85, len(times))), strict=True):
        mean = 2.5 - 2 * np.exp(-t / 2)  # Eq. 59, with a variance of 1/8 throughout
        true.plot(x, np.exp(-4 * (x - mean) ** 2) * 2 / np.sqrt(np.pi), color=colour, label=f"t = {t}")
        estimated.plot(x, density(t, x), color=colour)
        drift.plot(x, model.drift(t, x), color=colour)
        diffusion.plot(x, model.diffusion(t, x)[:, 0], color=colour)
    drift.plot(x, truth.drift(0.0, x), "k--", lw=1, label="true")
    diffusion.plot(x, truth.diffusion(0.0, x)[:, 0], "k--", lw=1)
    true.set(title="Fig. 1: true density", xlabel="x", ylim=(0, 1.6))
    estimated.set(title="Fig. 1: estimated density", xlabel="x", ylim=(0, 1.6))
    drift.set(title="Fig. 2: learned drift", xlabel="x")
    diffusion.set(title="Fig. 2: learned diffusion", xlabel="x", ylim=(0, 0.25))
    true.legend(frameon=False, ncols=3, fontsize="small", columnspacing=1)
    drift.legend(frameon=False)
    draw_paths((first, second), outcome, None, "Fig. 3: ")
    return figure


def uncontrolled(dubins, fes):
    """Figures 4 and 5."""
    figure = canvas(11, 3.2)
    axes = figure.subplots(1, 4)
    draw_paths(axes[:2], dubins, None, "Fig. 4: Dubins, ")
    draw_paths(axes[2:], fes, None, "Fig. 5: FES, ")
    return figure


def controlled(outcome, number):
    """Figure `number`, of the training controls, and the next one, of forecasts under unseen controls."""
    figure, times = canvas(12, 5.8), outcome.system.times(400)
    left, right = figure.subfigures(1, 2, width_ratios=(1, 4))

    def draw_control(ax, control):
        ax.plot(times, [as_control(control).at(t, np.zeros((1, 1)))[0, 0] for t in times], "k", lw=0.8)
        ax.set(xlabel="t", ylabel="u")

    training = left.subplots()
    left.suptitle(f"Fig. {number}: training controls")
    for run in outcome.runs:
        draw_control(training, run.control)
    axes = right.subplots(3, len(outcome.test_controls), height_ratios=(1, 2, 2))
    right.suptitle(f"Fig. {number + 1}: unseen controls")
    for column, control in zip(axes.T, outcome.test_controls, strict=True):
        draw_control(column[0], control)
        column[0].set_ylim(training.get_ylim())
        draw_paths(column[1:], outcome, control)
    return figure


def rates(sweeps):
    figure = canvas(11, 6)
    names = list(dict.fromkeys(sweep.system for sweep in sweeps))
    axes = figure.subplots(len(names), len(LABELS), sharey="row")
    for sweep in sweeps:
        ax = axes[names.index(sweep.system), list(LABELS).index(sweep.varied)]
        sizes, values = np.array(sweep.sizes), sweep.values("l2")
        means, colour = np.exp(np.log(values).mean(1)), TRUE if sweep.densities == "exact" else LEARNED
        ax.loglog(sizes, values, ".", color=colour, alpha=0.35)
        ax.loglog(sizes, means, "o-", color=colour, label=f"{sweep.densities}: {sweep.slope('l2')[0]:.2f}")
        if sweep.densities == "estimated":
            ax.loglog(sizes, means[-1] * np.sqrt(sizes[-1] / sizes), "k:", lw=1, label="slope −1/2")
        ax.set(title=sweep.system, xlabel=LABELS[sweep.varied])
        ax.set_xticks(sizes, map(str, sizes))
        ax.set_xticks([], minor=True)
        ax.legend(frameon=False, fontsize="small")
    for ax in axes[:, 0]:
        ax.set_ylabel("L² error of the forecast density")
    return figure


def risk(sweeps):
    figure, errors = canvas(8, 3.4), risk_errors(sweeps)
    for ax, (name, (density, cvar)) in zip(figure.subplots(1, len(errors)), errors.items(), strict=True):
        usual, ends = cvar[:, TAILS.index(0.05)], np.array([density.min(), density.max()])
        ax.loglog(
            density, usual, ".", color=LEARNED, alpha=0.5, label=f"slope {slope(density, usual)[0]:.2f}"
        )
        ax.loglog(ends, ends * (usual / density).max(), "k:", lw=1, label="slope 1, through the worst")
        ax.set(title=name, xlabel="L² error of the final density", ylabel="error of the 5% CVaR")
        ax.legend(frameon=False, fontsize="small")
    return figure
