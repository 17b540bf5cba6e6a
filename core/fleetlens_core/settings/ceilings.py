"""Settings for ceilings: the most that one run of an agent should use."""

from datetime import timedelta
from typing import Annotated, TypeVar

from pydantic import AfterValidator, Field, NonNegativeInt, PositiveFloat, PositiveInt

from fleetlens_core.settings.section import Duration, Section

OTHER_AGENTS = "*"

_Entry = TypeVar("_Entry", bound=Section)


class CeilingSettings(Section):
    cost_usd: PositiveFloat | None = None
    """The cost of the run's model calls, in US dollars."""
    tokens: PositiveInt | None = None
    """Input and output tokens together, including cached tokens."""
    llm_calls: PositiveInt | None = None
    """Successful model calls."""
    tool_calls: NonNegativeInt | None = None
    """Tool calls, including those that failed."""
    duration: Annotated[Duration, Field(gt=timedelta(0))] | None = None
    """The time from the run's first start to its last end."""


def with_defaults(by_agent: dict[str, _Entry]) -> dict[str, _Entry]:
    """Give each agent the values of `*` that it does not mention. An explicit null is a mention."""
    return {
        agent: by_agent.get(OTHER_AGENTS, own).model_copy(update=own.model_dump(exclude_unset=True))
        for agent, own in by_agent.items()
    }


Ceilings = Annotated[
    dict[Annotated[str, Field(min_length=1)], CeilingSettings], AfterValidator(with_defaults)
]
