"""Incidents, the findings in them, and what operators do about them."""

import hashlib
from enum import StrEnum

import msgspec

from fleetlens_core.clock import MINUTE
from fleetlens_core.model import Row
from fleetlens_core.model.finding import FindingStatus
from fleetlens_core.model.kinds import Kind
from fleetlens_core.model.owners import Limits, Owners, is_inside

IMPACT_WINDOW = 15 * MINUTE
"""An incident's recent impact is measured over this period, which ends at its latest finding."""

MAX_EXAMPLES = 5
"""The number of example traces that an incident lists."""


def stable_id(*parts: object) -> str:
    """Return an id that depends only on `parts`, so that every process computes the same id."""
    return hashlib.sha256(msgspec.json.encode(parts, order="deterministic")).hexdigest()[:32]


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
    """Why an incident ended. Only `recovered` means that the problem was seen to go away."""

    RECOVERED = "recovered"
    ACCEPTED = "accepted"
    """An operator accepted a cohort's new level as normal."""
    BACKGROUND = "background"
    """The problem continues, at a rate that is usual for the agent."""
    WITHDRAWN = "withdrawn"
    """Later spans showed that every finding was wrong."""
    LAPSED = "lapsed"
    """The findings stopped, but no healthy run confirmed a recovery."""
    CLOSED = "closed"
    """An operator closed the incident."""


class Impact(msgspec.Struct, kw_only=True, gc=False):
    findings: int = 0
    sessions: int | None = None
    """A run with no session id counts as one session. None if the findings are not about single runs."""
    wasted_usd: float | None = None
    recent_sessions: int | None = None
    """The sessions affected within `IMPACT_WINDOW`."""
    session_share: float | None = None
    effect: float | None = None
    incidents: int | None = None
    """For a flood summary, the number of incidents in it. None for any other incident."""


class Incident(Row, kw_only=True):
    """One occurrence of a problem. Only the incidents job writes these rows."""

    json_fields = ("impact",)

    id: str
    kind: Kind
    """The kind of the main findings. It changes when a warning comes true, or its reason is found."""
    kinds: list[str] = []
    """The kinds of all its findings. A destination that asks for any of them gets the incident."""
    cause: str
    """A hash of the kind, the subject and the cohort that the first main finding had."""
    related_causes: list[str] = []
    """The same hash for each sort of related finding that its runs have."""
    sequence: int
    """Numbers the incidents of one cause and service. A new incident's id is a hash of these three values."""
    subject: str = ""
    """The tool, model or rule that the findings share."""
    cohort: dict[str, str] = {}
    metric: str = ""
    """The cohort metric that changed most."""
    standing: bool = False
    """True if the findings describe an ongoing condition, such as a cohort's regression or a traffic stop.

    Such a finding is marked as resolved when the condition ends. Findings about single runs are never
    resolved: they only stop arriving.
    """
    agent: str = ""
    """Holds the service's name until a run names its agent. Empty if the incident spans agents."""
    agents: list[str] = []
    """The affected agents. While the agent is unknown, the agents that the service has run."""
    service: str = ""
    environment: str = ""
    owners: Owners = {}
    known_owners: Owners = {}
    """The same, without the findings of open runs that have not named their owner yet."""

    title: str = ""
    summary: str = ""
    status: IncidentStatus = IncidentStatus.OPEN
    resolution: str = ""
    severity: Severity = Severity.INFO
    """The highest severity that the incident has reached."""
    reasons: list[str] = []
    """Sentences that explain the severity."""
    impact: Impact = msgspec.field(default_factory=Impact)
    sure: bool = True
    """True if at least one finding has high confidence."""
    background: bool = False
    """True if findings arrive at a rate that is usual for the agent."""
    late: bool = False
    """True if every finding was already old when it arrived, as in a backfill."""
    examples: list[str] = []
    """Trace ids."""
    example_span_id: str = ""
    """The step to read first in the first example."""

    occurrence: int = 1
    previous_id: str = ""
    """The id of the previous occurrence of the same problem."""
    relapses: int = 0
    """How many times in a row the problem came back within a day of ending."""

    started_at: int = 0
    """When the problem began, by the spans' timestamps. The other times come from Fleetlens's clock."""
    opened_at: int = 0
    last_seen: int = 0
    """When a finding was last added, got worse, or changed its status."""
    active: bool = True
    """True if at least one finding is active."""
    accepted: bool = False
    """True if an operator accepted a cohort's new level as normal. That does not count as a recovery."""
    ended_at: int | None = None
    ended_within: Owners = {}
    """The limits of the operator who ended the incident."""
    version: int = 0

    def belongs_to(self, limits: Limits) -> bool:
        """True if someone with these limits may act on it, because no finding is known to be another's."""
        return is_inside(self.owners, limits) or is_inside(self.known_owners, limits)

    @property
    def agent_unknown(self) -> bool:
        """True if no run has named its agent yet, so that `agent` holds the service's name."""
        return bool(self.service) and self.agent == self.service

    @property
    def is_flood(self) -> bool:
        """True if this is a flood summary, which counts incidents that were too many to send one by one."""
        return self.impact.incidents is not None

    @property
    def has_several_agents(self) -> bool:
        """True if runs that joined before they named their agent turned out to belong to several agents."""
        return bool(self.service) and not self.agent_unknown and len(self.agents) > 1


class IncidentFinding(Row, kw_only=True):
    """A finding's entry in an incident. All of an incident's figures are computed from these rows."""

    incident_id: str
    finding_id: str
    kind: str = ""
    """Empty for a traffic stop, and in a row from an earlier release. It is then the incident's kind."""
    stage: int = 0
    """See `incidents/stages.py`. Among the rows that are not related, only those of the last stage count."""
    related: bool = False
    """True if the incident's main findings explain this one. It is listed, but is in none of the figures."""
    trace_id: str = ""
    span_id: str = ""
    session: int = 0
    """A hash of the session id, or of the trace id if the run has no session."""
    agent: str = ""
    """Empty until the run names its agent."""
    environment: str = ""
    owners: Owners = {}
    subject: str = ""
    """The tool, model or rule. For a score that stopped arriving, the score's name."""
    cohort: dict[str, str] = {}
    release: dict[str, str] = {}
    """The values in `cohort` that are a new release."""
    metric: str = ""
    headline: str = ""
    """For a finding about a cohort, one line with its figures."""
    summary: str = ""
    status: FindingStatus = FindingStatus.ACTIVE
    accepted: bool = False
    sure: bool = True
    informational: bool = False
    late: bool = False
    wasted_usd: float | None = None
    effect: float | None = None
    size: float = 0
    """The effect on a scale that all metrics share, on which 1 is a large effect."""
    session_share: float | None = None
    examples: list[str] = []
    onset: int = 0
    detected_at: int = 0
    joined_at: int = 0
    """When the finding was added to the incident."""
    seen_at: int = 0
    """When the finding was added, or last got worse or changed its status."""
    version: int = 0


class ActionKind(StrEnum):
    ACKNOWLEDGE = "acknowledge"
    CLOSE = "close"
    NOTE = "note"
    ACCEPT = "accept"
    """The new levels of all the incident's findings were accepted as normal, which ends the incident."""
    ACCEPT_FINDING = "accept_finding"
    """One finding's new level was accepted, and other findings are still active."""
    SILENCE = "silence"
    UNSILENCE = "unsilence"
    STOP = "stop"
    """The incident's open runs were stopped."""


class Action(Row, kw_only=True):
    """Something that an operator did. Rows are only appended, so any API replica can write them."""

    id: str
    incident_id: str
    """For `UNSILENCE` this holds the silence's id, because a silence may cover many incidents."""
    kind: ActionKind
    author: str = ""
    note: str = ""
    created_at: int
    within: Owners = {}
    """The operator's limits. The action changes only an incident that is inside them."""


class Silence(Row, kw_only=True):
    """Mutes the notifications of matching incidents. An empty field matches any value."""

    id: str
    incident_id: str = ""
    cause: str = ""
    """Set together with `incident_id`, so that a recurrence of the incident is muted too."""
    kind: str = ""
    agent: str = ""
    environment: str = ""
    author: str = ""
    note: str = ""
    created_at: int
    ends_at: int
    within: Owners = {}
    """The operator's limits. The silence covers only incidents that are inside them."""
    version: int = 0

    @property
    def ended_early(self) -> bool:
        return self.version > 0
