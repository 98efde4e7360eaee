"""What the diagnostics return."""

import textwrap
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal, TypeAlias, get_args

from sdefit.model.score import Score

Level: TypeAlias = Literal["problem", "caution", "note", "good"]
Basis: TypeAlias = Literal["held-out", "training", "unknown", "none"]

LEVELS: tuple[Level, ...] = get_args(Level)

_CLEAN_VERDICTS: dict[Basis, str] = {
    "held-out": "The model forecasts data that it has not seen, and no check found a fault.",
    "training": "The model reproduces its training data, but has not been tested on new data.",
    "unknown": "The model forecasts these data, which may have been part of its training.",
    "none": "The model has not been tested against data.",
}


@dataclass(frozen=True)
class Finding:
    """The result of one check.

    Attributes
    ----------
    check : a fixed name, such as "hidden state"
    level : "problem", "caution", "note" or "good"
    sentence : what was found
    remedy : what to do about it; empty where there is nothing to do
    """

    check: str
    level: Level
    sentence: str
    remedy: str = ""

    @property
    def alarming(self) -> bool:
        return self.level in ("problem", "caution")

    def __str__(self) -> str:
        text = f"{self.level}: {self.sentence} {self.remedy}"
        return textwrap.fill(text, 100, subsequent_indent="  ", break_on_hyphens=False)


@dataclass(frozen=True, repr=False)
class Diagnosis:
    """Findings, the gravest first. Iterate over it, print it, or index it by a check's name.

    Attributes
    ----------
    basis : "held-out", "training", "unknown" or "none"
        What the forecasts were compared with.
    score : the figures behind the findings on forecasts, if there were runs
    """

    findings: tuple[Finding, ...]
    basis: Basis
    score: Score | None

    @property
    def level(self) -> Level:
        """The gravest alarm; without one, "good" only if the model passed a held-out test."""
        if self.findings and self.findings[0].alarming:
            return self.findings[0].level
        judged = all(self[check].level == "good" for check in ("forecast error", "coverage") if check in self)
        return "good" if self.basis == "held-out" and judged else "note"

    @property
    def verdict(self) -> str:
        """The whole diagnosis in one sentence."""
        checks = ", ".join(finding.check for finding in self if finding.level == self.level)
        if self.level == "problem":
            return f"Do not rely on this model yet. See: {checks}."
        if self.level == "caution":
            return f"Use this model with care. See: {checks}."
        if self.level == "note" and self.basis == "held-out":
            return "No check found a fault, but the held-out data are too few to confirm the model."
        return _CLEAN_VERDICTS[self.basis]

    def __iter__(self) -> Iterator[Finding]:
        return iter(self.findings)

    def __contains__(self, check: object) -> bool:
        return any(finding.check == check for finding in self)

    def __getitem__(self, check: str) -> Finding:
        for finding in self:
            if finding.check == check:
                return finding
        raise KeyError(f"no finding on {check!r}; there are {[finding.check for finding in self]}")

    def __repr__(self) -> str:
        return "\n".join([self.verdict, *map(str, self)])
