"""Incidents, the findings in them, and what operators do about them."""

from enum import StrEnum

import msgspec

from fleetlens_core.model import Row
from fleetlens_core.model.finding import FindingStatus
from fleetlens_core.model.kinds import Kind


class Severity(StrEnum):
    INFO = "info"
    WARNING = "warning"
    CRITICAL = "critical"

    @property
    def rank(self) -> int:
        return list(Severity).index(self)


class IncidentStatus(StrEnum):
    OPEN = "open"
    ACKNOWLEDGED = "acknowledged"
    RESOLVED = "resolved"
    CLOSED = "closed"


class Resolution(StrEnum):
    """Why an incident ended. Only the first says that the problem went away."""

    RECOVERED = "recovered"
    ACCEPTED = "accepted"
    BACKGROUND = "background"
    WITHDRAWN = "withdrawn"
    LAPSED = "lapsed"
    CLOSED = "closed"


class Impact(msgspec.Struct, kw_only=True, gc=False):
    findings: int = 0
    sessions: int | None = None
    """A run with no session counts as one. None for an incident that is not made of runs."""
    wasted_usd: float | None = None
    recent_sessions: int | None = None
    """Affected in the quarter of an hour up to the latest finding."""
    session_share: float | None = None
    effect: float | None = None
    incidents: int | None = None
    """For a flood, how many incidents it stands for. None for any other incident."""


class Incident(Row, kw_only=True):
    """One occurrence of a problem. Only the incidents job writes it."""

    json_fields = ("impact",)

    id: str
    kind: Kind
    cause: str
    """A hash of the kind with the subject or the cohort, as they were when it opened."""
    sequence: int
    """Counts the incidents of one cause and service, so that any process makes the same id."""
    subject: str = ""
    cohort: dict[str, str] = {}
    metric: str = ""
    """Of those that moved, the one that moved most."""
    standing: bool = False
    """Its findings say when they are over. Findings on runs just stop coming."""
    agent: str = ""
    """The service, until a run's agent is known. Empty for an incident across agents."""
    agents: list[str] = []
    """Every agent that it concerns or, until one is known, may concern."""
    service: str = ""
    environment: str = ""

    title: str = ""
    summary: str = ""
    status: IncidentStatus = IncidentStatus.OPEN
    resolution: str = ""
    severity: Severity = Severity.INFO
    """The highest that it has reached."""
    reasons: list[str] = []
    impact: Impact = msgspec.field(default_factory=Impact)
    sure: bool = True
    background: bool = False
    late: bool = False
    """All of its evidence was already old when it arrived."""
    examples: list[str] = []
    example_span_id: str = ""
    """The step to read first in the first example."""

    occurrence: int = 1
    previous_id: str = ""
    relapses: int = 0
    """How many occurrences in a row came back within a day."""

    started_at: int = 0
    """When the problem began, by the runs' own times. The other times are by Fleetlens's clock."""
    opened_at: int = 0
    last_seen: int = 0
    """When its evidence last grew, or was found to be over."""
    active: bool = True
    """Whether any of its findings still stands."""
    accepted: bool = False
    """Whether an operator accepted a cohort's new level, which is no recovery."""
    ended_at: int | None = None
    version: int = 0

    @property
    def provisional(self) -> bool:
        """Whether the service stands in for an agent that no run has named yet."""
        return bool(self.service) and self.agent == self.service

    @property
    def is_flood(self) -> bool:
        """Whether it stands for other incidents, which were too many to send singly."""
        return self.impact.incidents is not None

    @property
    def shared(self) -> bool:
        """Whether runs that joined under their service have turned out to be other agents'."""
        return bool(self.service) and not self.provisional and len(self.agents) > 1


class Member(Row, kw_only=True):
    """A finding's part in an incident. Every figure of an incident is computed from these."""

    incident_id: str
    finding_id: str
    trace_id: str = ""
    span_id: str = ""
    session: int = 0
    """A hash of the session id, or else of the trace id."""
    agent: str = ""
    """Empty until it is known."""
    environment: str = ""
    subject: str = ""
    cohort: dict[str, str] = {}
    metric: str = ""
    summary: str = ""
    status: FindingStatus = FindingStatus.ACTIVE
    accepted: bool = False
    sure: bool = True
    informational: bool = False
    late: bool = False
    wasted_usd: float | None = None
    effect: float | None = None
    size: float = 0
    """The effect as a multiple of a large one, so that metrics can be compared."""
    session_share: float | None = None
    examples: list[str] = []
    onset: int = 0
    detected_at: int = 0
    joined_at: int = 0
    seen_at: int = 0
    version: int = 0


class ActionKind(StrEnum):
    ACKNOWLEDGE = "acknowledge"
    CLOSE = "close"
    NOTE = "note"
    ACCEPT = "accept"
    """Every level of the incident was accepted, which ends it."""
    ACCEPT_FINDING = "accept_finding"
    """One finding's level was accepted, and others still stand."""
    SILENCE = "silence"
    UNSILENCE = "unsilence"


class Action(Row, kw_only=True):
    """Only ever appended, so any number of API replicas can write them."""

    id: str
    incident_id: str
    """For the end of a silence, which may cover many incidents, this is the silence's id."""
    kind: ActionKind
    author: str = ""
    note: str = ""
    created_at: int


class Silence(Row, kw_only=True):
    """Holds back the notifications of the incidents that match every field that is not empty."""

    id: str
    incident_id: str = ""
    cause: str = ""
    """Set with `incident_id`, so that a recurrence stays silent too."""
    kind: str = ""
    agent: str = ""
    environment: str = ""
    author: str = ""
    note: str = ""
    created_at: int
    ends_at: int
    version: int = 0

    @property
    def ended_early(self) -> bool:
        return self.version > 0
