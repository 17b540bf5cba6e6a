"""The settings model. `load.py` fills it; `docs/reference/settings.md` is generated from it."""

from pathlib import Path
from typing import Annotated, Self

from pydantic import Field, model_validator

from fleetlens_core.model.dimensions import BUILT_IN_DIMENSIONS, LABELS
from fleetlens_core.roles import Role
from fleetlens_core.settings.access import AccessSettings
from fleetlens_core.settings.alerts import AlertSettings
from fleetlens_core.settings.analytics import AnalyticsSettings
from fleetlens_core.settings.checks import CheckSettings
from fleetlens_core.settings.clickhouse import ClickHouseSettings, Identifier, RetentionSettings
from fleetlens_core.settings.cohorts import CohortSettings
from fleetlens_core.settings.context import ContextSettings
from fleetlens_core.settings.dialects import AttributeSettings, ScoreSettings
from fleetlens_core.settings.forwarding import ForwardingSettings
from fleetlens_core.settings.health import HealthSettings
from fleetlens_core.settings.intake import LimitSettings, SpoolSettings
from fleetlens_core.settings.loops import LoopSettings
from fleetlens_core.settings.models import ModelSettings
from fleetlens_core.settings.queries import QuerySettings
from fleetlens_core.settings.redaction import RedactionSettings
from fleetlens_core.settings.sampling import RULE_FIELDS, SamplingSettings
from fleetlens_core.settings.section import Section

Port = Annotated[int, Field(ge=0, le=65535)]


class Settings(Section):
    data_dir: Path = Path("fleetlens-data")
    """Holds the spool and the embedded store. One process uses it at a time."""
    roles: list[Role] = Field(default=list(Role), min_length=1)
    """What this process does. Fewer than all three need `clickhouse.url`."""
    host: str = "127.0.0.1"
    """The address that every port binds."""
    port: Port = 8420
    """The API, the pages, health checks and metrics. 0 picks a free port."""
    otlp_grpc_port: Port = 4317
    """OTLP/gRPC."""
    otlp_http_port: Port = 4318
    """OTLP/HTTP."""
    public_url: Annotated[str, Field(pattern=r"^https?://\S+$")] | None = None
    """Where people reach the pages, for the links in alerts. Null: `host` and `port`."""
    dimensions: dict[Identifier, str] = {}
    """Cohort dimensions, as name: attribute, added to the built-in ones."""
    models: dict[str, ModelSettings] = {}
    """Windows and prices by model name."""
    scores: dict[str, ScoreSettings] = {}
    """Scale and direction by score name."""
    clickhouse: ClickHouseSettings = ClickHouseSettings()
    retention: RetentionSettings = RetentionSettings()
    access: AccessSettings = AccessSettings()
    limits: LimitSettings = LimitSettings()
    spool: SpoolSettings = SpoolSettings()
    attributes: AttributeSettings = AttributeSettings()
    redaction: RedactionSettings = RedactionSettings()
    sampling: SamplingSettings = SamplingSettings()
    forwarding: ForwardingSettings = ForwardingSettings()
    analytics: AnalyticsSettings = AnalyticsSettings()
    loops: LoopSettings = LoopSettings()
    context: ContextSettings = ContextSettings()
    cohorts: CohortSettings = CohortSettings()
    checks: CheckSettings = CheckSettings()
    alerts: AlertSettings = AlertSettings()
    health: HealthSettings = HealthSettings()
    queries: QuerySettings = QuerySettings()

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        if not self.sampling.hot_window < self.retention.steps <= self.retention.runs:
            raise ValueError(
                "retention.steps must be longer than sampling.hot_window and no longer than retention.runs"
            )
        if taken := sorted(self.dimensions.keys() & LABELS.keys()):
            raise ValueError(f"dimensions.{taken[0]} is a reserved name; choose another")
        known = {*RULE_FIELDS, *BUILT_IN_DIMENSIONS, *self.dimensions}
        for rule in self.sampling.rules:
            for field in rule.when.keys() - known:
                if not field.startswith("score:"):
                    raise ValueError(
                        f"sampling rule {rule.name!r} tests {field!r}, which is no run field or dimension;"
                        f" use one of {', '.join(sorted(known))}, score:<name>, or put it under attributes"
                    )
        return self
