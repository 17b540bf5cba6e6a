"""How analytics replicas share the traces."""

from typing import Self

from pydantic import Field, model_validator

from fleetlens_core.settings.section import Section


class AnalyticsSettings(Section):
    replicas: int = Field(default=1, ge=1, le=256)
    """How many analytics processes split the traces."""
    replica: int = Field(default=0, ge=0)
    """Which of them this is, from 0. Replica 0 also runs the fleet-wide jobs."""
    cached_steps: int = Field(default=400_000, ge=1)
    """Steps of open runs held in memory, at up to 7 kB each. Beyond it, quiet runs are re-read on change."""

    @model_validator(mode="after")
    def _check_replica(self) -> Self:
        if self.replica >= self.replicas:
            raise ValueError(f"replica must be below replicas ({self.replicas}); it counts from 0")
        return self
