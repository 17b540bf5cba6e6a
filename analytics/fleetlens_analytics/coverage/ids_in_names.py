"""Finds names that should be shared by many runs, but hold an id, such as the agent `support-7f3a9c2b`.

Names that differ only in their ids have one pattern, `support-<id>`. Real names can have one too, as in
`worker-1` to `worker-300`. They are told apart by use: a real name comes back in many runs.

An id may also look like a word, as a pod's suffix does. It shows as many names that start alike, have the
same length, and are used once.
"""

from dataclasses import dataclass
from os.path import commonprefix
from typing import Any, Literal, NamedTuple

from fleetlens_core.store import Store, Values
from fleetlens_core.store.feeds import batch_floor

Attribute = Literal["agent", "service", "environment", "model", "tool"]

FEW_RUNS = 10
"""A name with more runs than this is a real one. One with a session's id in it may have several."""
_FEWEST_NAMES = 20
_SHARE_WITH_FEW_RUNS = 0.8
# Real names often hold a short number, so those take more names, nearly all of them used only once.
_FEWEST_NUMBERED = 50
_SHARE_USED_ONCE = 0.9
_SHARED_START = 4  # characters
_SHORTEST_ID = 5  # characters. A language's or a country's code is shorter.
_MOST_PATTERNS = 50  # of an attribute
_LONGEST_PATTERN = 300
_MOST_TOOL_CALLS = 200_000

_UUID_OR_EMAIL = "(?i)[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}|[0-9a-z._+]+@[0-9a-z.-]+[.][a-z]{2,}"
# A whole word of hexadecimal digits, or a long one in which digits and letters alternate.
_IS_ID = "(match(word, '^[0-9a-fA-F]{6,}$') OR (length(word) >= 8 AND match(word, '[0-9][A-Za-z]+[0-9]')))"

_ADVICE: dict[Attribute, tuple[str, str, str]] = {
    "agent": (
        "gen_ai.agent.name",
        "nothing is learned about the agent, its cohorts are not compared, and its alerts cannot be routed",
        "Put the id in gen_ai.agent.id, or in gen_ai.conversation.id if it is a session's.",
    ),
    "service": (
        "service.name",
        "one problem looks like many, and a stop in its traffic is not noticed",
        "Put the id in service.instance.id.",
    ),
    "environment": (
        "deployment.environment.name",
        "one problem looks like many, and its alerts cannot be routed",
        "Put the id in an attribute of its own.",
    ),
    "model": (
        "gen_ai.request.model",
        "the model has no price or context window, and models are not compared",
        "Put the id in an attribute of its own, such as model.checkpoint.",
    ),
    "tool": (
        "gen_ai.tool.name",
        "repeated calls may not be seen as a loop, and one failing tool looks like many",
        "Put the id in the tool's arguments, or in gen_ai.tool.call.id if it is the call's.",
    ),
}


def _without_long_ids(name: str) -> str:
    words = (
        f"extractAll(replaceRegexpAll({name}, '{_UUID_OR_EMAIL}', '000000'), '[0-9A-Za-z]+|[^0-9A-Za-z]+')"
    )
    return f"arrayStringConcat(arrayMap(word -> if({_IS_ID}, '<id>', word), {words}))"


def pattern_of(name: str) -> str:
    """SQL for the pattern of a name. It is slow, so apply it after grouping by the name."""
    numbered = f"replaceRegexpAll({_without_long_ids(name)}, '[0-9]+', '<id>')"
    return f"leftUTF8(replaceRegexpAll({numbered}, '<id>([-_.:]?<id>)+', '<id>'), {_LONGEST_PATTERN})"


# An agent with no name of its own goes by its service's, and then the mistake is in the service's.
_OF_RUNS = """
    SELECT named.1 AS attribute, named.2 AS name, count() AS runs, max(trace_id) AS example
    FROM summaries FINAL ARRAY JOIN [
        ('agent', if(agent = service, '', toString(agent))), ('service', toString(service)),
        ('environment', toString(dimensions['environment'])), ('model', toString(model))
    ] AS named
    WHERE {runs} AND named.2 != '' GROUP BY attribute, named.2
"""
_OF_TOOLS = f"""
    SELECT 'tool' AS attribute, toString(tool) AS name, uniqExact(trace_id) AS runs, max(trace_id) AS example
    FROM (
        SELECT tool, trace_id FROM steps WHERE batch_id >= {{first:String}} AND batch_id < {{last:String}}
            AND kind = 'tool' ORDER BY batch_id DESC LIMIT {_MOST_TOOL_CALLS}
    ) GROUP BY tool
"""
_WITH_PATTERNS = f"""
    SELECT attribute, name, runs, example,
        if(
            countIf(long_id AND runs <= {FEW_RUNS}) OVER alike
                >= greatest({_FEWEST_NAMES}, {_SHARE_WITH_FEW_RUNS} * count() OVER alike)
            OR countIf(runs = 1) OVER alike
                >= greatest({_FEWEST_NUMBERED}, {_SHARE_USED_ONCE} * count() OVER alike),
            own_pattern, ''
        ) AS pattern
    FROM (
        SELECT attribute, name, runs, example, {pattern_of("name")} AS own_pattern,
            {_without_long_ids("name")} != name AS long_id
        FROM (NAMES)
    )
    WINDOW alike AS (PARTITION BY attribute, own_pattern)
"""
# Names that no pattern explains are grouped by their start and length.
_GROUPS = f"""
    SELECT attribute, pattern, min(name), max(name), countIf(runs <= {FEW_RUNS}) AS names,
        argMin((name, example), (runs, name))
    FROM ({_WITH_PATTERNS})
    GROUP BY attribute, pattern,
        if(pattern = '', (leftUTF8(name, {_SHARED_START}), lengthUTF8(name)), ('', 0))
    HAVING pattern != '' OR countIf(runs = 1) >= greatest({_FEWEST_NUMBERED}, {_SHARE_USED_ONCE} * count())
    ORDER BY names DESC, pattern, min(name) LIMIT {_MOST_PATTERNS} BY attribute
"""


class _Group(NamedTuple):
    pattern: str
    start: str
    """What its names start with, if they were grouped by that."""
    names: int
    example_name: str
    example: str


@dataclass(frozen=True, kw_only=True)
class IdInName:
    attribute: Attribute
    names: int
    patterns: list[str]
    """Commonest first."""
    starts: list[tuple[str, int]]
    """For the patterns that `pattern_of` does not give: how their names start, and their length."""
    example_name: str
    example: str
    """The id of a trace with that name."""
    problem: str
    fix: str


def ids_in_names(store: Store, runs: str, values: dict[str, Any], limits: Values) -> list[IdInName]:
    """At most one for each attribute. `runs` is a condition on summaries, with `since` and `until` bound."""
    names = f"{_OF_RUNS.replace('{runs}', runs)} UNION ALL {_OF_TOOLS}"
    batches = {"first": batch_floor(values["since"]), "last": batch_floor(values["until"] + 1)}
    groups: dict[str, list[_Group]] = {}
    for attribute, pattern, first, last, count, (name, example) in store.rows(
        _GROUPS.replace("NAMES", names), values | batches, limits
    ):
        start = "" if pattern else commonprefix([first, last])  # noqa: RUF071 (these are not paths)
        if pattern or len(name) - len(start) >= _SHORTEST_ID:
            group = _Group(pattern or f"{start}<id>", start, count, name, example)
            groups.setdefault(attribute, []).append(group)
    found = []
    for attribute, (sent_as, harm, fix) in _ADVICE.items():
        if own := groups.get(attribute):
            count = sum(each.names for each in own)
            found.append(
                IdInName(
                    attribute=attribute,
                    names=count,
                    patterns=list(dict.fromkeys(each.pattern for each in own)),
                    starts=[(each.start, len(each.example_name)) for each in own if each.start],
                    example_name=own[0].example_name,
                    example=own[0].example,
                    problem=f"{count:,} {attribute} names seem to hold an id, so {harm}.",
                    fix=f"Send the same {sent_as}, or your framework's {attribute} name, in every run. {fix}",
                )
            )
    return found
