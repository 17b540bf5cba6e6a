"""When a trace counts as finished, and which traces are kept."""

from datetime import timedelta
from typing import Literal, Self

from pydantic import Field, NonNegativeInt, PositiveInt, model_validator

from fleetlens_core.settings.section import Duration, Section, Share

RULE_FIELDS = (
    "name",
    "state",
    "outcome",
    "failure",
    "session_id",
    "is_run",
    "spans",
    "orphans",
    "llm_calls",
    "failed_llm_calls",
    "tool_calls",
    "input_tokens",
    "output_tokens",
    "peak_context_tokens",
    "cost_usd",
    "seconds",
    "finding",
)
"""What a rule can test besides dimensions and `score:<name>`."""


class Bounds(Section):
    above: float | None = None
    """Matches numbers greater than this."""
    below: float | None = None
    """Matches numbers less than this."""

    @model_validator(mode="after")
    def _check_given(self) -> Self:
        if self.above is None and self.below is None:
            raise ValueError("give above, below or both")
        return self


Scalar = bool | int | float | str
Condition = Scalar | list[Scalar] | Bounds


class Rule(Section):
    name: str = Field(min_length=1)
    """Shown with the verdict."""
    action: Literal["keep", "drop"]
    """What happens to a trace that meets every condition."""
    rate: Share = 1.0
    """The share of its traces that a `keep` rule keeps."""
    when: dict[str, Condition] = {}
    """Conditions on run fields, dimensions and scores: a value, a list of values, or bounds."""
    attributes: dict[str, Condition] = {}
    """Conditions on span or resource attributes. Each must hold for some span of the trace."""


class SamplingSettings(Section):
    baseline_rate: Share = 0.05
    """The share of unremarkable traces that is kept."""
    by_session: bool = False
    """Draw once per session instead of once per trace, so that conversations stay together."""
    rules: list[Rule] = []
    """Tried in order, before the built-in reasons. The first that matches decides."""
    cap_per_minute: PositiveInt = 100
    """Traces a minute kept in full for each built-in reason and agent. About as many again are thinned in."""
    first_runs: NonNegativeInt = 3
    """Runs kept for each dimension value that has not been seen before."""
    settle: Duration = timedelta(seconds=30)
    """Quiet time after which a whole trace is complete. Several of the SDKs' 5 s export intervals."""
    idle_timeout: Duration = timedelta(minutes=30)
    """Quiet time after which a trace without its root, or with orphans, is incomplete."""
    hot_window: Duration = timedelta(hours=6)
    """How long every span is held, at the least, and so how long a drop can be undone."""
    entry_points: list[str] = []
    """Services whose callers export no spans, so that a remote parent is not a missing one."""
