"""A symptom is something visible in a run that usually means that it went badly."""

from collections.abc import Mapping
from enum import StrEnum, auto

SYMPTOM = "symptom:"
"""The prefix that makes a symptom's name into the name of a measure, a metric or a mark."""
SYMPTOM_RATE = "symptom_rate"
"""The measure and the metric that say whether a run has any symptom."""


class Symptom(StrEnum):
    """The built-in symptoms. These values are stored."""

    REFUSAL = auto()
    GAVE_UP = auto()
    EMPTY_REPLY = auto()
    HANDOVER = auto()
    LAST_TOOL_FAILED = auto()
    INVALID_TOOL_CALL = auto()
    NO_TOOL_USED = auto()
    USER_REPEATED = auto()


DESCRIPTIONS: Mapping[str, str] = {
    Symptom.REFUSAL: "the final reply refuses the request",
    Symptom.GAVE_UP: "the final reply gives up",
    Symptom.EMPTY_REPLY: "the final reply is empty",
    Symptom.HANDOVER: "the agent hands over to a person",
    Symptom.LAST_TOOL_FAILED: "the last tool call failed",
    Symptom.INVALID_TOOL_CALL: "a tool call is invalid or names an unknown tool",
    Symptom.NO_TOOL_USED: "the agent uses no tool, though it nearly always does",
    Symptom.USER_REPEATED: "the user repeats or corrects themselves",
}
"""Each completes the words "runs in which"."""


def symptoms_in(measures: Mapping[str, float]) -> list[str] | None:
    """Return the names of a run's symptoms, or None if its spans cannot show them."""
    if SYMPTOM_RATE not in measures:
        return None
    return sorted(
        name.removeprefix(SYMPTOM) for name, value in measures.items() if value and name.startswith(SYMPTOM)
    )
