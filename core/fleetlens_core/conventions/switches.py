"""The switch that makes each instrumentation record something, for the coverage report's fixes."""

from enum import Enum, auto


class Need(Enum):
    MESSAGES = auto()
    TOOL_CONTENT = auto()
    USAGE = auto()
    CALLS = auto()
    """A span with usage for each model call."""


_SWITCHES: dict[str, dict[Need, str]] = {}


def switch_for(scope: str, need: Need) -> str | None:
    """Return what to set in the instrumentation with this scope name, if that is known."""
    return _SWITCHES.get(scope, {}).get(need)
