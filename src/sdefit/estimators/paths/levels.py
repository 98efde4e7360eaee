"""One more row for each noisy state's diffusion: its mean level, as the residuals' spectrum shows it."""

import numpy as np

from sdefit.data.steps import Steps
from sdefit.estimators.paths.residuals import Residuals
from sdefit.estimators.paths.targets import Weighting
from sdefit.regression.equations import NormalEquations
from sdefit.regression.layout import Layout

_STEPS = 2000


def with_spectrum(
    systems: list[NormalEquations], layout: Layout, weighting: Weighting, excerpt: Steps
) -> list[NormalEquations]:
    """The outputs' `systems`, with what the `excerpt` says in order beyond what its steps say one by one."""
    flat = weighting.noise.flat
    if layout.outputs[-1].is_drift or not flat.precision.any():
        return systems
    some = Residuals(excerpt[:: 1 + len(excerpt) // _STEPS], weighting.pilot, weighting.pace)
    step = np.average(some.steps.durations, weights=some.trust)
    leaked = np.average(weighting.leak(some.steps.durations) * some.carried**2, axis=1, weights=some.trust)
    levels = (flat.variance - leaked) / step
    counted = len(excerpt) / (2 * weighting.levels**2)
    precisions = np.maximum(flat.precision * step**2 - counted, 0) / weighting.copies
    means = np.average(layout.diffusion_features.values(some.expected_middle), axis=1, weights=some.trust)
    extended = []
    for system, output in zip(systems, layout.outputs, strict=True):
        if not output.is_drift:
            rows = np.outer(means[output.columns], output.pattern.diagonal() * np.sqrt(precisions))
            system += NormalEquations.from_rows(rows, levels * np.sqrt(precisions))
        extended.append(system)
    return extended
