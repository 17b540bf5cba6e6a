"""How analytics replicas share the traces."""

from typing import Self

from pydantic import ByteSize, Field, model_validator

from fleetlens_core.settings.section import Bytes, Section


class AnalyticsSettings(Section):
    replicas: int = Field(default=1, ge=1, le=256)
    """How many analytics processes split the traces."""
    replica: int = Field(default=0, ge=0)
    """Which of them this is, from 0. Replica 0 also runs the fleet-wide jobs."""
    cache_bytes: Bytes = ByteSize(512 * 2**20)
    """Memory for open runs and their steps, which take 0.5 to 1 kB each and are read again if they do not
    fit. Allow at least 4 kB a run, or whole runs are read again at every span, which is slow."""
    routine_steps_per_second: int = Field(default=2000, ge=1)
    """Steps that go to keeping unremarkable open runs' summaries current, at about a twentieth
    of a core by default. Beyond it they lag, by two minutes at most. Findings and closed runs do not."""
    correct_clocks: bool = True
    """Date the runs of a sender whose clock is steadily wrong by Fleetlens's clock, so that they count as
    live traffic. Turn it off to replay old traces at their own speed and have them keep their dates."""

    @model_validator(mode="after")
    def _check_replica(self) -> Self:
        if self.replica >= self.replicas:
            raise ValueError(f"replica must be below replicas ({self.replicas}); it counts from 0")
        return self
