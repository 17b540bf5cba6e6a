"""The model of all settings.

`Settings`, below, is the top level. Its sections are grouped by topic in the other modules, and `section.py`
has their base class and the value types that they share. `load.py` reads the settings from a file, variables
and flags. `make docs` generates `docs/reference/settings.md` from the fields' docstrings.
"""

from pathlib import Path
from typing import Annotated, Self

from pydantic import Field, model_validator

from fleetlens_core.model.dimensions import BUILT_IN_DIMENSIONS, LABELS
from fleetlens_core.roles import Role
from fleetlens_core.settings.access import AccessSettings
from fleetlens_core.settings.alerts import AlertSettings, HealthSettings
from fleetlens_core.settings.analytics import (
    AnalyticsSettings,
    CheckSettings,
    CohortSettings,
    ContextSettings,
    LoopSettings,
    ModelSettings,
)
from fleetlens_core.settings.attributes import AttributeSettings, ScoreSettings
from fleetlens_core.settings.ceilings import Ceilings
from fleetlens_core.settings.clickhouse import ClickHouseSettings, QuerySettings, RetentionSettings
from fleetlens_core.settings.intake import LimitSettings, SpoolSettings
from fleetlens_core.settings.judges import JudgeSettings, check_judges
from fleetlens_core.settings.redaction import RedactionSettings
from fleetlens_core.settings.sampling import RULE_FIELDS, ForwardingSettings, SamplingSettings
from fleetlens_core.settings.section import Identifier, Section
from fleetlens_core.settings.sign_on import SignOnSettings, check_sign_on
from fleetlens_core.settings.stopping import Stopping
from fleetlens_core.settings.symptoms import SymptomSettings
from fleetlens_core.settings.variants import VariantSettings

Port = Annotated[int, Field(ge=0, le=65535)]


class Settings(Section):
    data_dir: Path = Path("fleetlens-data")
    """The directory for the spool and the embedded database. Only one process can use it at a time."""
    roles: list[Role] = Field(default=list(Role), min_length=1)
    """The roles that this process runs. To run fewer than all three, set `clickhouse.url`."""
    host: str = "127.0.0.1"
    """The address on which all ports listen."""
    port: Port = 8420
    """The port for the API, the pages, health checks and metrics. 0 picks a free port."""
    otlp_grpc_port: Port = 4317
    """The port that receives OTLP over gRPC."""
    otlp_http_port: Port = 4318
    """The port that receives OTLP over HTTP."""
    public_url: Annotated[str, Field(pattern=r"^https?://\S+$")] | None = None
    """The URL at which people open the pages, used for links in alerts. If null, links use `host` and
    `port`."""
    dimensions: dict[Identifier, str] = {}
    """Your own cohort dimensions, as `name: attribute`. They are added to the built-in dimensions."""
    models: dict[str, ModelSettings] = {}
    """Context windows and prices, by model name. They take priority over the bundled price list."""
    scores: dict[str, ScoreSettings] = {}
    """The scale and direction of each score, by score name."""
    clickhouse: ClickHouseSettings = ClickHouseSettings()
    retention: RetentionSettings = RetentionSettings()
    access: AccessSettings = AccessSettings()
    sign_on: SignOnSettings | None = None
    """Single sign-on for the pages, by OpenID Connect. It needs `public_url` and `access.tokens`."""
    limits: LimitSettings = LimitSettings()
    spool: SpoolSettings = SpoolSettings()
    attributes: AttributeSettings = AttributeSettings()
    redaction: RedactionSettings = RedactionSettings()
    sampling: SamplingSettings = SamplingSettings()
    forwarding: ForwardingSettings = ForwardingSettings()
    analytics: AnalyticsSettings = AnalyticsSettings()
    loops: LoopSettings = LoopSettings()
    ceilings: Ceilings = {}
    """The most that one run should use, by agent name. A run that uses more gets a `ceiling_passed` finding.
    The name `*` sets every ceiling that an agent does not set itself. Null in an agent's entry lifts one."""
    stopping: Stopping = {}
    """When a run's verdict says stop, by agent name. The name `*` sets what an agent does not set itself.
    Both reasons are on by default, because only an agent that asks for its verdict can be stopped."""
    context: ContextSettings = ContextSettings()
    cohorts: CohortSettings = CohortSettings()
    symptoms: SymptomSettings = SymptomSettings()
    prompt_variants: VariantSettings = VariantSettings()
    judges: list[JudgeSettings] = []
    """Models that score a sample of runs. With none, no content leaves the machine for judging."""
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
        check_judges(self.judges, self.redaction)
        if self.sign_on:
            check_sign_on(self.access, self.public_url)
        known = {*RULE_FIELDS, *BUILT_IN_DIMENSIONS, *self.dimensions}
        for rule in self.sampling.rules:
            for field in rule.when.keys() - known:
                if not field.startswith("score:"):
                    raise ValueError(
                        f"sampling rule {rule.name!r} tests {field!r}, which is not a run field or dimension;"
                        f" use one of {', '.join(sorted(known))}, score:<name>, or put it under attributes"
                    )
        return self
