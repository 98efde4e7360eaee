"""What a fit chose and found out. Plain values only, so that it is saved as JSON."""

from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias

from sdefit.data.experiment import Names

Method: TypeAlias = Literal["auto", "transition", "weak", "strong"]
Structure: TypeAlias = Literal["auto", "constant", "scalar", "diagonal", "full"]
Constraint: TypeAlias = Literal["soft", "hard"]


@dataclass(frozen=True)
class Record:
    """How a model was learned.

    Attributes
    ----------
    method : "transition", "weak", "transition+weak" or "strong"
    diffusion : "constant", "scalar", "diagonal" or "full"
    settings : the hyperparameters in use, under the names that `fit` takes
    terms : for each learned function, the terms that it is made of, in words
    sensor_noise : the standard deviation of each state's measurement noise; zero where none was found
    sensor_variance_error : the standard error of its square
    observation : the parts of the observation model, if it is more than independent noise of that size
    decisions : every other choice that the fit made, with its reason, in words
    hidden_states : the names of the states that no sensor reads, which follow the others in the entries above
    delays : how late each control acts, in the data's time unit; empty with no hidden state and no delay
    """

    method: str
    diffusion: str
    constraint: str
    n_experiments: int
    n_observations: int
    settings: dict[str, Any] = field(default_factory=dict)
    terms: dict[str, list[str]] = field(default_factory=dict)
    sensor_noise: list[float] = field(default_factory=list)
    sensor_variance_error: list[float] = field(default_factory=list)
    observation: dict[str, Any] = field(default_factory=dict)
    decisions: dict[str, str] = field(default_factory=dict)
    hidden_states: list[str] = field(default_factory=list)
    delays: list[float] = field(default_factory=list)

    @property
    def from_paths(self) -> bool:
        """Whether it learned from individuals' steps, which identify the drift and the diffusion."""
        return "transition" in self.method.split("+")

    @property
    def from_snapshots(self) -> bool:
        """Whether it learned from distributions at separate times."""
        return self.method != "transition"

    def unseen(self, names: Names) -> list[str]:
        """A line for the hidden states and one for the delays, if there are any."""
        unit = f" {names.time_unit}" if names.time_unit else ""
        late = [f"{u} by {lag:.4g}{unit}" for u, lag in zip(names.control, self.delays, strict=False) if lag]
        kinds = {"hidden states": self.hidden_states, "delays": late}
        return [f"{kind}: {', '.join(items)}" for kind, items in kinds.items() if items]

    def describe(self, names: Names) -> str:
        clock = f" (in {names.time_unit} from {names.time_origin})" if names.time_unit else ""
        counted = "observations" if self.from_snapshots else "steps"
        lines = [
            f"SDE in {', '.join(names.state)} over {names.time}{clock}, "
            + (f"controlled by {', '.join(names.control)}" if names.control else "with no control"),
            *self.unseen(names),
            f"method: {self.method}, from {self.n_observations:,} {counted} "
            f"in {self.n_experiments} experiment{'s' * (self.n_experiments != 1)}",
            f"diffusion: {self.diffusion}, with the {self.constraint} constraint",
            *(f"{output}: {', '.join(terms)}" for output, terms in self.terms.items()),
        ]
        noisy = [
            f"{name} ± {std:.3g}" for name, std in zip(names.state, self.sensor_noise, strict=False) if std
        ]
        if noisy:
            lines.append(f"measurement noise, kept out of the diffusion: {', '.join(noisy)}")
        lines += [f"{subject}: {decision}" for subject, decision in self.decisions.items()]
        if not self.from_paths:
            lines.append("Snapshots fix the forecast distributions, not the drift and diffusion themselves.")
        return "\n".join(lines)
