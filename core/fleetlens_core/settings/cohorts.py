"""The cohort scan."""

from datetime import timedelta

from pydantic import Field

from fleetlens_core.settings.section import Duration, Section


class CohortSettings(Section):
    false_alarm_interval: Duration = Field(default=timedelta(days=30), ge=timedelta(hours=1))
    """A healthy fleet gets at most one false cohort finding in this time, on average."""
    min_effect: float = Field(default=0.03, gt=0, lt=0.5)
    """The smallest change in a score or a rate that is worth a finding: 0.03 is 3 points."""
    min_increase: float = Field(default=0.25, gt=0, le=10)
    """The smallest rise in tokens, cost or latency that is worth a finding: 0.25 is 25%."""
    release_dimensions: list[str] = []
    """Your own dimensions that name something rolled out, so that a new value is judged from its first
    runs. Built-in versions, models and nodes are, and so are names that end in `version`."""
    history_runs: int = Field(default=150_000, ge=5_000, le=5_000_000)
    """Runs that the scan holds in memory, at about 200 bytes each. Beyond this, older ones are thinned."""
