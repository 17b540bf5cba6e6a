"""The declaration of a detector: everything that the rest of Fleetlens needs to know about it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from fleetlens_analytics.detectors.screens import Screen
from fleetlens_analytics.runs.gaps import Gap
from fleetlens_analytics.runs.tail import Extension
from fleetlens_analytics.runs.view import RunView
from fleetlens_core.model.finding import Finding
from fleetlens_core.model.incident import Severity
from fleetlens_core.model.kinds import Kind
from fleetlens_core.model.learned import Learned
from fleetlens_core.settings import Settings


@dataclass(kw_only=True)
class Assessment:
    """What a detector concludes about one run.

    The tracker adds `measures`, `details` and `gaps` to the run's fields of the same names.
    """

    findings: list[Finding] = field(default_factory=list)
    """Every finding that holds for the spans so far. An earlier finding that is missing here is withdrawn.
    The tracker fills in `trace_id`, `session_id`, `dimensions` and `version`."""
    measures: dict[str, float] = field(default_factory=dict)
    details: dict[str, Any] = field(default_factory=dict)
    gaps: list[str] = field(default_factory=list)


Assess = Callable[[RunView, Settings, Learned], Assessment]
"""A pure function. The tracker calls it on every revision of a run, open or closed, with `run.state` set.
In a long open run, the view may hold only the latest steps. `runs/tail.py` explains that."""
Extend = Callable[[Extension, Settings, Learned], bool]
"""Updates the detector's details in an extended summary. Returns False if it needs the whole run instead."""


@dataclass(frozen=True)
class RateMetric:
    """A metric that gives the share of a cohort's runs that have a detector's problem."""

    name: str
    scanned: bool = True
    """Whether the cohort scan reports a rise in this rate as a regression."""
    from_findings: bool = True
    """Whether the rate counts the runs that have a finding. If not, `cohorts/metrics.py` defines it."""


@dataclass(frozen=True, kw_only=True)
class IncidentType:
    """The title and the range of severities of one kind of incident."""

    kind: Kind
    title: str
    subject_format: str = " ({})"
    """Added to the title, with the finding's subject (a tool, a model or a rule) in place of `{}`."""
    titles_by_subject: Mapping[str, str] = field(default_factory=dict)
    """Complete titles for the subjects that `title` does not describe well."""
    usual_severity: Severity = Severity.WARNING
    """The severity before the incident's impact is counted."""
    highest_severity: Severity = Severity.CRITICAL
    """Use WARNING for forecasts, and for problems that spoil measurements but do not affect users."""
    only_costs_money: bool = False
    """True if the problem does no other harm. Wasted money alone then makes its incident critical."""


@dataclass(frozen=True, kw_only=True)
class Detector(IncidentType):
    """Declares one kind of finding. The registry finds it in a top-level variable of its module."""

    rate: RateMetric | None = None
    blinded_by: tuple[Gap, ...] = ()
    """The inputs that the detector needs. In a run with one of these gaps, it may miss the problem."""
    explains_regressions: bool = False
    """True if runs with this problem can be worse on every metric. A regression that disappears without
    them joins their incident. For the detector's own `rate`, that is so in any case."""
    raises_cost: bool = False
    """Like `explains_regressions`, for tokens, cost and latency only."""
    joins_incidents: bool = True
    """If False, its findings are only shown. No route or severity setting can turn one into an alert."""
    screen: type[Screen] | None = None
    """Without a screen, an open run is assessed at its routine turn."""
    assess: Assess | None = None
    """None if the findings come only from a job that looks at many runs. Two detectors may share a screen
    or an assessment, which then runs only once."""
    extend: Extend | None = None
    """Only for a detector whose details must stay current, or whose findings the latest steps cannot show."""
