"""Finds names that many runs should share, but that contain an id, such as the agent `support-7f3a9c2b`.

Names that differ only in their ids have the same pattern, `support-<id>`. Real names can share a pattern too,
as `worker-1` to `worker-300` do. The difference is in their use: a real name appears in many runs.

An id can also look like a word, as a pod's suffix does. It then shows as many names that have the same start
and the same length, and that are each used once.
"""

from collections import defaultdict
from dataclasses import dataclass
from os.path import commonprefix
from typing import Literal, NamedTuple

from fleetlens_core.conventions.genai import AGENT_NAME, REQUEST_MODEL, TOOL_NAME
from fleetlens_core.queries.summaries.coverage import NameGroup, Period, name_groups
from fleetlens_core.store import Store, Values

Attribute = Literal["agent", "service", "environment", "model", "tool"]

_MIN_ID_LENGTH = 5  # a shorter suffix may be a language code or a country code


class _Advice(NamedTuple):
    span_attribute: str
    consequence: str
    fix: str


_ADVICE: dict[Attribute, _Advice] = {
    "agent": _Advice(
        AGENT_NAME,
        "Fleetlens cannot learn what is usual for the agent, compare its cohorts or route its alerts",
        "Put the id in gen_ai.agent.id, or in gen_ai.conversation.id if it identifies a session.",
    ),
    "service": _Advice(
        "service.name",
        "one problem looks like many, and Fleetlens does not notice if the service's traffic stops",
        "Put the id in service.instance.id.",
    ),
    "environment": _Advice(
        "deployment.environment.name",
        "one problem looks like many, and alerts cannot be routed by environment",
        "Put the id in a separate attribute.",
    ),
    "model": _Advice(
        REQUEST_MODEL,
        "Fleetlens cannot find the model's price or context window, or compare models",
        "Put the id in a separate attribute, such as model.checkpoint.",
    ),
    "tool": _Advice(
        TOOL_NAME,
        "repeated calls may not be recognised as a loop, and one failing tool looks like many",
        "Put the id in the tool's arguments, or in gen_ai.tool.call.id if it identifies the call.",
    ),
}


@dataclass(frozen=True, kw_only=True)
class IdInName:
    attribute: Attribute
    names: int
    patterns: list[str]
    """The most common pattern comes first."""
    starts: list[tuple[str, int]]
    """For the ids that look like words: the start that the names share, and the names' length."""
    example_name: str
    example: str
    """The id of a trace that has the example name."""
    problem: str
    fix: str


def ids_in_names(store: Store, period: Period, limits: Values) -> list[IdInName]:
    """Return at most one entry for each attribute."""
    groups: dict[str, list[NameGroup]] = defaultdict(list)
    for group in name_groups(store, period, limits):
        if group.pattern or len(group.example_name) - len(_shared_start(group)) >= _MIN_ID_LENGTH:
            groups[group.attribute].append(group)
    return [_describe(attribute, groups[attribute]) for attribute in _ADVICE if attribute in groups]


def _shared_start(group: NameGroup) -> str:
    return commonprefix([group.lowest_name, group.highest_name])  # noqa: RUF071 (these are not paths)


def _describe(attribute: Attribute, groups: list[NameGroup]) -> IdInName:
    span_attribute, consequence, fix = _ADVICE[attribute]
    names = sum(group.names for group in groups)
    return IdInName(
        attribute=attribute,
        names=names,
        patterns=list(dict.fromkeys(group.pattern or f"{_shared_start(group)}<id>" for group in groups)),
        starts=[(_shared_start(group), len(group.example_name)) for group in groups if not group.pattern],
        example_name=groups[0].example_name,
        example=groups[0].example_trace,
        problem=f"{names:,} {attribute} names seem to hold an id, so {consequence}.",
        fix=f"Send the same {span_attribute}, or your framework's {attribute} name, in every run. {fix}",
    )
