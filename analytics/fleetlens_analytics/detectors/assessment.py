"""The shape of a detector that looks at one run."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from fleetlens_analytics.runs.view import RunView
from fleetlens_core.model.finding import Finding
from fleetlens_core.queries.learned import Learned
from fleetlens_core.settings import Settings


@dataclass(kw_only=True)
class Assessment:
    findings: list[Finding] = field(default_factory=list)
    """All that hold for the spans so far; one that is no longer returned is withdrawn. The caller
    fills in `trace_id`, `session_id`, `dimensions` and `version`."""
    measures: dict[str, float] = field(default_factory=dict)
    details: dict[str, Any] = field(default_factory=dict)
    gaps: list[str] = field(default_factory=list)
    """These three are added to the run's fields of the same names."""


Detector = Callable[[RunView, Settings, Learned], Assessment]
"""A pure function, called on every revision of every run, open or closed, with `run.state` set."""
