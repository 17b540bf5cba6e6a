"""Finds names that should be shared by many runs, but hold an id, such as the agent `support-7f3a9c2b`.

Names that differ only in their ids have one pattern, `support-<id>`. Real names can have one too, as in
`worker-1` to `worker-300`. They are told apart by use: a real name comes back in many runs.
"""

from dataclasses import dataclass
from typing import Any, Literal

from fleetlens_core.feed import batch_floor
from fleetlens_core.store import Store, Values

Attribute = Literal["agent", "service", "environment", "model", "tool"]

FEW_RUNS = 10
"""A name with more runs than this is a real one. One with a session's id in it may have several."""
_FEWEST_NAMES = 20
_SHARE_WITH_FEW_RUNS = 0.8
# Real names often hold a short number, so those take more names, nearly all of them used only once.
_FEWEST_NUMBERED = 50
_SHARE_USED_ONCE = 0.9
_MOST_PATTERNS = 50  # of an attribute
_LONGEST_PATTERN = 300
_MOST_TOOL_CALLS = 200_000

_UUID = "(?i)[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}"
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
    words = f"extractAll(replaceRegexpAll({name}, '{_UUID}', '000000'), '[0-9A-Za-z]+|[^0-9A-Za-z]+')"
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
_PATTERNS = f"""
    SELECT attribute, pattern, countIf(runs <= {FEW_RUNS}) AS names,
        argMin((name, example), (runs, name)) AS shown
    FROM (
        SELECT attribute, name, runs, example, {pattern_of("name")} AS pattern,
            {_without_long_ids("name")} != name AS long_id
        FROM (NAMES)
    )
    GROUP BY attribute, pattern
    HAVING countIf(long_id AND runs <= {FEW_RUNS})
            >= greatest({_FEWEST_NAMES}, {_SHARE_WITH_FEW_RUNS} * count())
        OR countIf(runs = 1) >= greatest({_FEWEST_NUMBERED}, {_SHARE_USED_ONCE} * count())
    ORDER BY names DESC, pattern LIMIT {_MOST_PATTERNS} BY attribute
"""


@dataclass(frozen=True, kw_only=True)
class IdInName:
    attribute: Attribute
    names: int
    patterns: list[str]
    """Commonest first."""
    example_name: str
    example: str
    """The id of a trace with that name."""
    problem: str
    fix: str


def ids_in_names(store: Store, runs: str, values: dict[str, Any], limits: Values) -> list[IdInName]:
    """At most one for each attribute. `runs` is a condition on summaries, with `since` and `until` bound."""
    names = f"{_OF_RUNS.replace('{runs}', runs)} UNION ALL {_OF_TOOLS}"
    batches = {"first": batch_floor(values["since"]), "last": batch_floor(values["until"] + 1)}
    rows = store.rows(_PATTERNS.replace("NAMES", names), values | batches, limits)
    found = []
    for attribute, (sent_as, harm, fix) in _ADVICE.items():
        if own := [row[1:] for row in rows if row[0] == attribute]:
            count, (name, example) = sum(each[1] for each in own), own[0][2]
            found.append(
                IdInName(
                    attribute=attribute,
                    names=count,
                    patterns=[each[0] for each in own],
                    example_name=name,
                    example=example,
                    problem=f"{count:,} {attribute} names seem to hold an id, so {harm}.",
                    fix=f"Send the same {sent_as}, or your framework's {attribute} name, in every run. {fix}",
                )
            )
    return found
