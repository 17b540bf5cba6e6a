"""A symptom is something visible in a run that usually means that it went badly."""

from collections.abc import Mapping
from enum import StrEnum, auto

import msgspec

from fleetlens_core.model.digest import Digest

SYMPTOM = "symptom:"
"""The prefix that makes a symptom's name into the name of a measure, a metric or a mark."""
SYMPTOM_RATE = "symptom_rate"
"""The measure and the metric that say whether a run has any symptom."""
SYMPTOM_GRADER = "symptom_grader"
"""The measure that holds `SymptomSettings.grader`. Absent under the default settings."""

ANY_SYMPTOM = "any"
"""In a filter, this name stands for every symptom."""
USED_TOOLS = "used_tools"
"""The measure that says whether a run used a tool or a retrieval. Absent if the run had no need to."""
LATER_TURN = "later_turn"
"""The measure, beside `USED_TOOLS`, that says whether the run continues an earlier conversation."""
FIRST_REQUEST = "first_request"
"""The key in `Run.details` of a `Request`."""


class Request(msgspec.Struct, gc=False):
    """What the user asked in a run whose prompt does not hold the session's earlier messages."""

    message: Digest
    answered: bool
    system: int | None = None
    """The system prompt's fingerprint, if nothing else says which part of the application made the run."""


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
    UNBACKED_CLAIM = auto()
    UNANSWERED_QUESTION = auto()


# For each symptom: what there is more of when its rate rises, and what is true of a run that has it.
_WORDING: Mapping[str, tuple[str, str]] = {
    Symptom.REFUSAL: ("refusals", "the final reply refuses the request"),
    Symptom.GAVE_UP: ("replies that give up", "the final reply gives up"),
    Symptom.EMPTY_REPLY: ("empty replies", "the final reply is empty"),
    Symptom.HANDOVER: ("handovers to a person", "the agent hands over to a person"),
    Symptom.LAST_TOOL_FAILED: (
        "runs that end on a failed tool call",
        "the last tool call fails or never runs",
    ),
    Symptom.INVALID_TOOL_CALL: ("invalid tool calls", "a tool call is invalid or names an unknown tool"),
    Symptom.NO_TOOL_USED: (
        "answers given without a tool",
        "the agent answers without calling a tool",
    ),
    Symptom.USER_REPEATED: ("users repeating themselves", "the user repeats or corrects themselves"),
    Symptom.UNBACKED_CLAIM: (
        "claims of actions that were not taken",
        "the agent says that it has acted, but only looked things up",
    ),
    Symptom.UNANSWERED_QUESTION: (
        "tasks that end on a question",
        "the agent stops a task to ask a question, and nobody answers",
    ),
}


def is_symptom_metric(metric: str) -> bool:
    return metric == SYMPTOM_RATE or metric.startswith(SYMPTOM)


def counted_by(metric: str) -> str:
    """Return what a symptom metric counts, such as "refusals" for `symptom:refusal`."""
    if metric == SYMPTOM_RATE:
        return "runs with a symptom"
    name = metric.removeprefix(SYMPTOM)
    return _WORDING[name][0] if name in _WORDING else f"runs with the symptom {name}"


def description(name: str) -> str:
    """Return words that complete "runs in which"."""
    return _WORDING[name][1] if name in _WORDING else f"the custom symptom {name} matches"


def symptoms_in(measures: Mapping[str, float]) -> list[str] | None:
    """Return the names of a run's symptoms, or None if none was found and the spans cannot show them all."""
    found = [name for name, value in measures.items() if value and name.startswith(SYMPTOM)]
    return sorted(name.removeprefix(SYMPTOM) for name in found) if found or SYMPTOM_RATE in measures else None
