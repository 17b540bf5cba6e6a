"""Incidents and where they are sent."""

import os
from collections import Counter
from datetime import timedelta
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Self

from pydantic import Field, SecretStr, model_validator

from fleetlens_core.errors import FleetlensError
from fleetlens_core.model.incident import Severity
from fleetlens_core.model.kinds import Kind
from fleetlens_core.settings.section import Duration, Section, Share


class Secret(Section):
    """Written as the text itself, or as `{file: PATH}` or `{env: NAME}`."""

    value: SecretStr | None = None
    """The text itself."""
    file: Path | None = None
    """A file that holds it."""
    env: str | None = None
    """A variable that holds it."""

    @model_validator(mode="before")
    @classmethod
    def _accept_text(cls, given: object) -> object:
        if not isinstance(given, str | dict | Secret):
            raise ValueError("must be text in quotes, {file: PATH} or {env: NAME}")
        return {"value": given} if isinstance(given, str) else given

    @model_validator(mode="after")
    def _check_source(self) -> Self:
        if [self.value, self.file, self.env].count(None) != 2:
            raise ValueError("give the text itself, or exactly one of file and env")
        return self

    def read(self) -> str:
        if self.file:
            try:
                text = self.file.read_text("utf-8-sig")
            except OSError as error:
                raise FleetlensError(f"cannot read {self.file}: {error.strerror}") from None
            except UnicodeError:
                raise FleetlensError(f"{self.file} is not UTF-8 text") from None
        else:
            text = self.value.get_secret_value() if self.value else os.environ.get(self.env or "", "")
        if not text.strip():
            raise FleetlensError(f"{self.file or self.env or 'a value'} is missing or empty")
        return text.strip()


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
    """What receives the notifications."""
    name: Annotated[str, Field(pattern=r"^[A-Za-z0-9_-]{1,64}$")] | None = None
    """Identifies it in the outbox. Null: the type, then `webhook-2` and so on."""
    url: Secret | None = None
    """Where to post. For `alertmanager`, its base URL. Optional for `pagerduty`."""
    secret: Secret | None = None
    """For `webhook`: the signing secret. Null: requests are not signed."""
    routing_key: Secret | None = None
    """For `pagerduty`: the integration key."""
    min_severity: Severity = Severity.WARNING
    """Incidents below this are not sent here."""
    kinds: list[Kind] = []
    """Send only these kinds. Empty: all."""
    agents: list[str] = []
    """Send only these agents' incidents; `*` matches any text. Empty: all."""
    environments: list[str] = []
    """Send only these environments' incidents; `*` matches any text. Empty: all."""
    flood_after: int = Field(default=5, ge=1, le=10_000)
    """Alike incidents sent singly in an hour, enough to show a pattern. The rest make one summary."""
    include_content: bool = False
    """Add an excerpt of an example step's input and output, as stored after redaction."""
    timeout: Annotated[Duration, Field(gt=timedelta(0), le=timedelta(minutes=1))] = timedelta(seconds=10)
    """The limit on a whole request, from connecting to the last header of the reply."""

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
    """Where notifications go. With none, incidents are only shown."""
    criticality: dict[str, Criticality] = {}
    """By agent. `high` raises its incidents by one level of severity, `low` lowers them by one."""
    resolve_after: Annotated[Duration, Field(ge=timedelta(seconds=1))] = timedelta(minutes=15)
    """An incident made of runs resolves after this long with no new evidence, once a healthy run is seen."""
    critical_share: Share = 0.2
    """The share of sessions at which an incident is widespread: one user in five notices."""
    critical_usd: float = Field(default=50, gt=0)
    """Money wasted by an incident's current runs that is worth waking someone for."""
    background_share: Share = 0.05
    """A lasting rate of bad runs up to this is background: shown, but not sent. 0 turns that off."""
    steady_for: Annotated[Duration, Field(ge=timedelta(minutes=30), le=timedelta(days=7))] = timedelta(
        hours=6
    )
    """How long runs or scores must have flowed before their stopping is an incident: longer than a batch."""

    @model_validator(mode="after")
    def _check_names(self) -> Self:
        if len(self.named_destinations()) < len(self.destinations):
            raise ValueError("two destinations have the same name")
        return self

    def named_destinations(self) -> dict[str, DestinationSettings]:
        named = {}
        unnamed: Counter[str] = Counter()
        for each in self.destinations:
            unnamed[each.type] += each.name is None
            suffix = f"-{unnamed[each.type]}" if unnamed[each.type] > 1 else ""
            named[each.name or f"{each.type}{suffix}"] = each
        return named
