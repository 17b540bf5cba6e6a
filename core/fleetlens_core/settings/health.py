"""How Fleetlens watches itself."""

from datetime import timedelta
from typing import Annotated

from pydantic import Field

from fleetlens_core.settings.alerts import Secret
from fleetlens_core.settings.section import Duration, Section


class HealthSettings(Section):
    stalled_after: Annotated[Duration, Field(ge=timedelta(seconds=1))] = timedelta(minutes=3)
    """A job that has failed or hung for this long is stalled. The default outlasts a ClickHouse restart."""
    heartbeat_url: Secret | None = None
    """Requested with GET while alerts can flow, for a service that raises an alarm when the requests stop."""
    heartbeat_every: Annotated[Duration, Field(ge=timedelta(seconds=1))] = timedelta(minutes=1)
    """The time between those requests."""
