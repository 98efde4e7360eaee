"""Reproduce section 5 of the paper, and measure what section 4 predicts. docs/paper.md has the results."""

import argparse
from pathlib import Path

import experiments
import figures
import rates

from sdefit.systems import SYSTEMS


def main():
    parser = argparse.ArgumentParser(prog="python benchmarks/paper", description=__doc__)
    parser.add_argument("-o", "--output", type=Path, default=Path("build/paper"), help="the figures' folder")
    parser.add_argument("--quick", action="store_true", help="tiny sizes, which only show that it runs")
    options = parser.parse_args()
    options.output.mkdir(parents=True, exist_ok=True)

    outcomes, sweeps = {}, []
    for name, system in SYSTEMS.items():
        print(f"section 5: {name}", flush=True)
        outcomes[name] = experiments.reproduce(system, quick=options.quick)
    for name in rates.VARIANCES:
        print(f"section 4: {name}", flush=True)
        sweeps += rates.measure(outcomes[name], quick=options.quick)
    print("", experiments.report(outcomes), rates.report(sweeps), rates.report_risk(sweeps), sep="\n\n")

    drawn = {
        "ou": figures.ornstein_uhlenbeck(outcomes["ou"]),
        "dubins-fes": figures.uncontrolled(outcomes["dubins"], outcomes["fes"]),
        "controlled-ou": figures.controlled(outcomes["controlled-ou"], 6),
        "controlled-dubins": figures.controlled(outcomes["controlled-dubins"], 8),
        "rates": figures.rates(sweeps),
        "cvar": figures.risk(sweeps),
    }
    for name, figure in drawn.items():
        figures.save(figure, options.output / f"paper-{name}.png")
    print(f"\nThe figures are in {options.output}")


if __name__ == "__main__":
    main()
