"""Settings for prompt variants."""

from typing import Annotated

from pydantic import Field

from fleetlens_core.settings.section import Section


class VariantSettings(Section):
    enabled: bool = True
    """Work out the dimension `prompt_variant` from system prompts and tool definitions."""
    max_per_agent: Annotated[int, Field(ge=1, le=500)] = 50
    """The most variants that one agent may have. At this limit, a variant that has had no run for a day makes
    room for a new one. If there is none, the new prompt's runs get no variant."""
    max_total: Annotated[int, Field(ge=1, le=20_000)] = 2000
    """The same limit for all agents together. Their templates are held in memory."""
