"""Bounds on the API's queries."""

from datetime import timedelta
from typing import Annotated

from pydantic import ByteSize, Field

from fleetlens_core.settings.section import Bytes, Duration, Section


class QuerySettings(Section):
    # ClickHouse reads a limit of 0 as no limit.
    timeout: Annotated[Duration, Field(ge=timedelta(seconds=1))] = timedelta(seconds=10)
    """How long one statement may run for the API or a page. Ten times what a list should take."""
    memory: Bytes = ByteSize(1 << 30)
    """How much memory it may use. The embedded store shares the process with ingest."""

    def limits(self) -> dict[str, int]:
        """As ClickHouse settings."""
        return {"max_execution_time": int(self.timeout.total_seconds()), "max_memory_usage": int(self.memory)}
