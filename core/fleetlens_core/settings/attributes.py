"""Settings that say how to read a user's own attributes and scores."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from fleetlens_core.settings.section import Section, Share

Attribute = Annotated[str, Field(min_length=1)]


class AttributeSettings(Section):
    """Each setting names a span attribute of your own. It takes priority over the built-in conventions."""

    kinds: dict[Attribute, dict[str, Literal["llm", "tool", "agent", "chain"]]] = {}
    """How to tell what a span is, as attribute: {value: kind}. The case of the value is ignored."""
    agent: Attribute | None = None
    """The agent's name."""
    session_id: Attribute | None = None
    """The id that all the traces of one conversation share."""
    user_id: Attribute | None = None
    """The id of the end user."""
    model: Attribute | None = None
    """The model that was requested."""
    provider: Attribute | None = None
    """The provider that serves the model."""
    response_id: Attribute | None = None
    """The provider's id for a reply."""
    input_tokens: Attribute | None = None
    """A model call's input tokens."""
    output_tokens: Attribute | None = None
    """A model call's output tokens."""
    cache_read_tokens: Attribute | None = None
    """Input tokens read from the cache."""
    cache_write_tokens: Attribute | None = None
    """Input tokens written to the cache."""
    total_tokens: Attribute | None = None
    """Input plus output tokens. Fleetlens uses it to tell whether the input count includes cached tokens."""
    finish_reason: Attribute | None = None
    """Why the model stopped."""
    input: Attribute | None = None
    """A model call's messages, or an agent's task."""
    output: Attribute | None = None
    """A model's or an agent's reply."""
    tool: Attribute | None = None
    """A tool's name."""
    arguments: Attribute | None = None
    """A tool's arguments."""
    result: Attribute | None = None
    """A tool's result."""


class ScoreSettings(Section):
    attribute: Attribute | None = None
    """A span attribute that holds this score, as a number or a label."""
    min: float = 0
    """The low end of the scale."""
    max: float = 1
    """The high end of the scale."""
    higher_is_better: bool = True
    """False for a score such as toxicity."""
    threshold: float | None = None
    """A value worse than this fails. If null, the middle of the scale is used."""
    labels: dict[str, Share] = {}
    """The value of each label, from 0 (worst) to 1. Labels such as `pass` are built in. Case is ignored."""

    @model_validator(mode="after")
    def _check_scale(self) -> Self:
        if self.min >= self.max:
            raise ValueError("min must be below max; if lower is better, set higher_is_better: false")
        if self.threshold is not None and not self.min <= self.threshold <= self.max:
            raise ValueError(f"threshold must lie between min ({self.min:g}) and max ({self.max:g})")
        return self
