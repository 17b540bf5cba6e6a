"""Settings for incidents, for alert destinations, and for alerts about Fleetlens's own health."""

from collections import Counter
from datetime import timedelta
from enum import StrEnum
from typing import Annotated, Self

from pydantic import Field, model_validator

from fleetlens_core.model.incident import Severity
from fleetlens_core.model.kinds import Kind
from fleetlens_core.settings.section import Duration, Secret, Section, Share


class DestinationType(StrEnum):
    WEBHOOK = "webhook"
    SLACK = "slack"
    PAGERDUTY = "pagerduty"
    ALERTMANAGER = "alertmanager"


class Criticality(StrEnum):
    LOW = "low"
    NORMAL = "normal"
    HIGH = "high"


class DestinationSettings(Section):
    type: DestinationType
    """The kind of service that receives the notifications."""
    name: Annotated[str, Field(pattern=r"^[A-Za-z0-9_-]{1,64}$")] | None = None
    """The name under which this destination's notifications are stored. If null, the name is the type,
    with a number from the second one on: `webhook`, `webhook-2` and so on."""
    url: Secret | None = None
    """The URL that notifications are posted to. For `alertmanager`, give its base URL. For `pagerduty` it
    is optional."""
    secret: Secret | None = None
    """For `webhook`: the secret that signs requests. If null, requests are not signed."""
    routing_key: Secret | None = None
    """For `pagerduty`: the integration key."""
    min_severity: Severity = Severity.WARNING
    """Incidents with a lower severity are not sent to this destination."""
    kinds: list[Kind] = []
    """Send only incidents of these kinds. If empty, all kinds are sent."""
    agents: list[str] = []
    """Send only incidents of these agents. `*` matches any text. If empty, all agents match."""
    environments: list[str] = []
    """Send only incidents in these environments. `*` matches any text. If empty, all environments match."""
    flood_after: int = Field(default=5, ge=1, le=10_000)
    """How many similar incidents are sent one by one in an hour. The rest are sent as one summary. The
    default is enough to show a pattern."""
    include_content: bool = False
    """Add an excerpt of an example step's input and output, as stored after redaction."""
    timeout: Annotated[Duration, Field(gt=timedelta(0), le=timedelta(minutes=1))] = timedelta(seconds=10)
    """The time limit for a whole request, from connecting until the last header of the reply."""

    @model_validator(mode="after")
    def _check_fields(self) -> Self:
        pagerduty = self.type is DestinationType.PAGERDUTY
        if (self.routing_key if pagerduty else self.url) is None:
            raise ValueError(f"a {self.type} destination needs {'routing_key' if pagerduty else 'url'}")
        if self.routing_key and not pagerduty:
            raise ValueError("only a pagerduty destination takes routing_key")
        if self.secret and self.type is not DestinationType.WEBHOOK:
            raise ValueError("only a webhook destination takes secret")
        return self


class AlertSettings(Section):
    destinations: list[DestinationSettings] = Field(default=[], max_length=100)
    """Where notifications are sent. If there are none, incidents appear only in the pages and the API."""
    criticality: dict[str, Criticality] = {}
    """How important each agent is, by agent name. `high` raises the severity of its incidents by one
    level, and `low` lowers it by one."""
    resolve_after: Annotated[Duration, Field(ge=timedelta(seconds=1))] = timedelta(minutes=15)
    """An incident about individual runs is resolved after this long without new evidence, provided that a
    healthy run has been seen."""
    critical_share: Share = 0.2
    """The share of affected sessions at which an incident counts as widespread. At the default, one user
    in five notices it."""
    critical_usd: float = Field(default=50, gt=0)
    """An incident's severity is raised once its current runs have wasted this many US dollars. Set it to
    an amount that is worth waking someone for."""
    background_share: Share = 0.05
    """A long-lasting rate of bad runs up to this share counts as usual. Its incident is listed but not
    sent. 0 turns this off."""
    steady_for: Annotated[Duration, Field(ge=timedelta(minutes=30), le=timedelta(days=7))] = timedelta(
        hours=6
    )
    """How long runs or scores must have arrived steadily before their stopping opens an incident. The
    default is longer than a typical batch job."""

    @model_validator(mode="after")
    def _check_names(self) -> Self:
        if len(self.named_destinations()) < len(self.destinations):
            raise ValueError("two destinations have the same name")
        return self

    def named_destinations(self) -> dict[str, DestinationSettings]:
        """Return the destinations by name. A destination without a name is named after its type."""
        named = {}
        unnamed: Counter[str] = Counter()
        for each in self.destinations:
            unnamed[each.type] += each.name is None
            suffix = f"-{unnamed[each.type]}" if unnamed[each.type] > 1 else ""
            named[each.name or f"{each.type}{suffix}"] = each
        return named


class HealthSettings(Section):
    stalled_after: Annotated[Duration, Field(ge=timedelta(seconds=1))] = timedelta(minutes=3)
    """A job that has been failing or hanging for this long is reported as stalled. The default is longer
    than a restart of ClickHouse."""
    heartbeat_url: Secret | None = None
    """Fleetlens sends GET requests to this URL for as long as it is able to send alerts. Use it with a
    service that raises an alarm when the requests stop."""
    heartbeat_every: Annotated[Duration, Field(ge=timedelta(seconds=1))] = timedelta(minutes=1)
    """The time between two heartbeat requests."""
