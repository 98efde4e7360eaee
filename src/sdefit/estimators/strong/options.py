"""The hyperparameters that only the strong form has. Whatever is left as None is chosen."""

from dataclasses import dataclass
from typing import Literal, TypeAlias

from sdefit.compute.arrays import check_choice, check_count, check_positive
from sdefit.compute.limits import MAX_MATCHING_POINTS

FrameKind: TypeAlias = Literal["moving", "fixed"]
Sampling: TypeAlias = Literal["near", "uniform"]


@dataclass(frozen=True)
class StrongOptions:
    """Keyword arguments of `fit(method="strong")`.

    Attributes
    ----------
    frame : "moving" (the default) or "fixed"
        "moving" estimates each density relative to its own mean and covariance. "fixed" is the
        estimator as published: it works in the data's units, with a kernel and no linear terms.
    bandwidth
        The smoothing width in space. In the moving frame it is a share of the cloud's own width, at
        most 1; in the fixed frame it is the paper's 1/μ.
    time_bandwidth, time_ridge
        The length scale `1/√(2ν)` of the time kernel, and what is added to its Gram matrix's diagonal.
    points
        At how many points, over all experiments, the equation is matched.
    sampling : "near" (the default) or "uniform"
        Whether points are drawn near each experiment's data, or over the box that it spans in the frame.
    """

    frame: FrameKind | None = None
    bandwidth: float | None = None
    time_bandwidth: float | None = None
    time_ridge: float | None = None
    points: int | None = None
    sampling: Sampling | None = None

    def __post_init__(self) -> None:
        if self.frame is not None:
            check_choice("frame", self.frame, ("moving", "fixed"))
        if self.sampling is not None:
            check_choice("sampling", self.sampling, ("near", "uniform"))
        for name in ("bandwidth", "time_bandwidth", "time_ridge"):
            check_positive(name, getattr(self, name))
        if self.moving and (self.bandwidth or 0) > 1:
            raise ValueError(
                f"bandwidth is a share of the cloud's width, at most 1, not {self.bandwidth}; "
                'for a width in the units of the data, pass frame="fixed"'
            )
        if self.points is not None:
            check_count("points", self.points, 10, MAX_MATCHING_POINTS)

    @property
    def moving(self) -> bool:
        return self.frame != "fixed"
