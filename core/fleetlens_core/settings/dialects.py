"""How users' own attributes and scores are read."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from fleetlens_core.settings.section import Section, Share

Attribute = Annotated[str, Field(min_length=1)]


class AttributeSettings(Section):
    """Each names a span attribute of your own, which is read before those of the known conventions."""

    kinds: dict[Attribute, dict[str, Literal["llm", "tool", "agent", "chain"]]] = {}
    """What a span is, as attribute: {value: kind}. Case is ignored."""
    agent: Attribute | None = None
    """The agent's name."""
    session_id: Attribute | None = None
    """What the traces of one conversation share."""
    model: Attribute | None = None
    """The model as requested."""
    provider: Attribute | None = None
    """Who serves the model."""
    response_id: Attribute | None = None
    """The provider's id of a reply."""
    input_tokens: Attribute | None = None
    """A call's input tokens."""
    output_tokens: Attribute | None = None
    """A call's output tokens."""
    cache_read_tokens: Attribute | None = None
    """Input tokens read from the cache."""
    cache_write_tokens: Attribute | None = None
    """Input tokens written to the cache."""
    total_tokens: Attribute | None = None
    """Input and output together. It shows whether the input count includes the cache."""
    finish_reason: Attribute | None = None
    """Why the model stopped."""
    input: Attribute | None = None
    """A call's messages, or an agent's task."""
    output: Attribute | None = None
    """A call's or an agent's reply."""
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
    """A value worse than this fails. Null: the middle of the scale."""
    labels: dict[str, Share] = {}
    """Quality by label, from 0 (worst) to 1, added to the usual ones such as `pass`. Case is ignored."""

    @model_validator(mode="after")
    def _check_scale(self) -> Self:
        if self.min >= self.max:
            raise ValueError("min must be below max; if lower is better, set higher_is_better: false")
        if self.threshold is not None and not self.min <= self.threshold <= self.max:
            raise ValueError(f"threshold must lie between min ({self.min:g}) and max ({self.max:g})")
        return self
