"""An agent's prompt variants."""

from datetime import datetime

from fleetlens_api.models.base import Model


class PromptEdit(Model):
    removed: str
    added: str
    """Both have one sentence on each line. Either may be empty."""


class PromptVariant(Model):
    id: str
    """The value of the dimension `prompt_variant`."""
    first_seen: datetime
    last_seen: datetime
    """When its latest run started. This is saved every ten minutes."""
    templates: list[str] | None
    """One for each prompt that its runs use, with `{…}` where it varies. Null if content is not stored."""
    previous: str | None
    """The variant that this one was most probably edited from."""
    edits: list[PromptEdit] | None
    """The first ten changes since `previous`. Null if that is not known, or content is not stored."""


class PromptVariants(Model):
    agent: str
    items: list[PromptVariant]
    """The newest first."""
    limit_reached: bool
    """True if new prompts get no variant, because of a limit in the `prompt_variants` settings."""
