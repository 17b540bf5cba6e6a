"""Settings for stopping: when an agent that asks for its run's verdict is told to stop."""

from typing import Annotated

from pydantic import AfterValidator, Field

from fleetlens_core.settings.ceilings import with_defaults
from fleetlens_core.settings.section import Section


class StopSettings(Section):
    loops: bool = True
    """Stop a run while it is in a confirmed loop. A suspicion never stops a run."""
    ceilings: bool = True
    """Stop a run that has certainly passed one of its `ceilings`."""


Stopping = Annotated[dict[Annotated[str, Field(min_length=1)], StopSettings], AfterValidator(with_defaults)]
