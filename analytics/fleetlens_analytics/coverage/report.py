"""The coverage report: which detectors cannot see, what is wrong in the set-up, and what would fix it."""

from dataclasses import dataclass
from itertools import groupby
from operator import itemgetter
from typing import Any, NamedTuple

from fleetlens_analytics.coverage.clock_skews import ClockSkew, clock_skews
from fleetlens_analytics.coverage.ids_in_names import FEW_RUNS, IdInName, ids_in_names, pattern_of
from fleetlens_analytics.runs.gaps import Gap
from fleetlens_core.clock import HOUR
from fleetlens_core.model.kinds import Kind
from fleetlens_core.store import Store, Values

_MOST_AGENTS = 1000
_END_OF_TIME = 2**63 - 1


class _Advice(NamedTuple):
    problem: str
    blinds: tuple[Kind, ...]
    fix: str
    least_share: float = 0
    """Of the agent's runs. Below this, it is an ordinary event and not a fault in the set-up."""


_CAPTURE = "Turn on content capture in the instrumentation. With redaction.store_content off, none is stored."
_ADVICE = {
    Gap.NO_MODEL_CALLS: _Advice(
        "No span is recognised as a model call.",
        (Kind.CONTEXT_RISK, Kind.CONTEXT_EXHAUSTED, Kind.PREFIX_BREAK, Kind.MODEL_CHANGED),
        "Instrument the model's client, or map your own spans with the setting attributes.kinds.",
        least_share=0.5,
    ),
    Gap.NO_TOKEN_COUNTS: _Advice(
        "Model calls have no input token count, so tokens and cost are missing or too low.",
        (Kind.CONTEXT_RISK, Kind.PREFIX_BREAK),
        "Send gen_ai.usage.input_tokens, or name your attribute in attributes.input_tokens."
        " When streaming from OpenAI, set stream_options.include_usage.",
    ),
    Gap.NO_TOOL_CONTENT: _Advice(
        "Tool arguments and results are not recorded, so a repeat cannot be told from progress.",
        (Kind.LOOP, Kind.REWARD_HACKING, Kind.FALSE_COMPLETION),
        _CAPTURE,
    ),
    Gap.NO_REPLY_CONTENT: _Advice(
        "The model's replies are not recorded, so rounds of critique and claims of success cannot be read.",
        (Kind.LOOP, Kind.FALSE_COMPLETION),
        _CAPTURE,
    ),
    Gap.UNKNOWN_WINDOW: _Advice(
        "The model's context window is not known.",
        (Kind.CONTEXT_RISK,),
        "Set models.<name>.context_window.",
    ),
    Gap.NO_ERROR_MESSAGE: _Advice(
        "A model call was refused, and its span does not say why.",
        (Kind.CONTEXT_EXHAUSTED,),
        "Record the provider's error as the span's status message or as an exception event.",
    ),
    Gap.NO_RESPONSE_MODEL: _Advice(
        "Calls do not say which model answered.",
        (Kind.MODEL_CHANGED,),
        "Send gen_ai.response.model or model.checkpoint on model calls.",
    ),
    Gap.NO_PROMPT_PREFIX: _Advice(
        "Calls have neither cache counts nor input messages.",
        (Kind.PREFIX_BREAK,),
        "Send gen_ai.usage.cache_read.input_tokens or gen_ai.input.messages.",
    ),
    Gap.UNKNOWN_PRICE: _Advice(
        "The model's price is not known, so these runs have no cost.",
        (),
        "Set models.<name>.input_price and output_price.",
    ),
    Gap.NO_SCORES: _Advice(
        "No run has a score, so cohorts are compared on failures, loops, tokens and time, but not quality.",
        (Kind.COHORT_REGRESSION, Kind.SUSPICIOUS_IMPROVEMENT),
        "Send gen_ai.evaluation.result events, or POST /api/v1/scores. A sample of runs is enough.",
        least_share=1,
    ),
    Gap.UNKNOWN_SCORE_SCALE: _Advice(
        "A score is off its scale or has an unknown label, so it is shown but not judged.",
        (Kind.COHORT_REGRESSION, Kind.SUSPICIOUS_IMPROVEMENT),
        "Set scores.<name>.min and max, or scores.<name>.labels.",
    ),
    Gap.DROPPED_ATTRIBUTES: _Advice(
        "The SDK dropped attributes, which can take token counts and replies from the end of a long run.",
        (Kind.CONTEXT_RISK, Kind.LOOP, Kind.PREFIX_BREAK),
        "Raise OTEL_SPAN_ATTRIBUTE_COUNT_LIMIT in the agent from its default of 128, to 10000 for instance.",
    ),
    Gap.ONE_TRACE_PER_CALL: _Advice(
        "Each model call is a trace of its own, so the run that they belong to cannot be seen.",
        (Kind.LOOP, Kind.CONTEXT_RISK, Kind.PREFIX_BREAK),
        "Open a span around the agent's whole task, so that its calls share a trace.",
        least_share=0.5,
    ),
    Gap.ORPHANS: _Advice(
        "Many finished runs have spans whose parent never arrived. That points to head sampling upstream,"
        " a full export queue, or processes that exit without flushing.",
        (Kind.LOOP, Kind.COHORT_REGRESSION),
        "Set OTEL_TRACES_SAMPLER=always_on in every service, and shut the tracer provider down on exit."
        " If a caller exports no spans, list the service that it calls in sampling.entry_points.",
        least_share=0.2,
    ),
    Gap.UNEXPLAINED_FAILURE: _Advice(
        "Runs fail with no error type or message, so the environment's failures count as the model's.",
        (Kind.ENVIRONMENT_FAULT,),
        "Set error.type, or record the exception, on the span that fails.",
        least_share=0.01,
    ),
    Gap.NO_NODE: _Advice(
        "The environment fails runs that do not say where they ran, so a bad node passes for a bad tool.",
        (Kind.ENVIRONMENT_FAULT,),
        "Send k8s.node.name, or name your attribute in dimensions.node.",
        least_share=0.01,
    ),
    Gap.NO_SPLIT: _Advice(
        "Runs name a data set but not its split.",
        (Kind.SPLIT_LEAK,),
        "Send dataset.split beside dataset.hash.",
    ),
    Gap.NO_TASK_IDENTITY: _Advice(
        "Runs name a split, but have neither a task id nor a first input.",
        (Kind.SPLIT_LEAK,),
        "Send task.id, or turn on content capture in the instrumentation.",
    ),
    Gap.NO_ACTIONS: _Advice(
        "Runs name the message that they handle, but do not show which tools they call.",
        (Kind.REPLAY_DIVERGENCE,),
        "Trace tool executions, or turn on content capture in the instrumentation.",
    ),
    Gap.NO_TOOL_SPANS: _Advice(
        "A tool that has a rate has no spans, so these runs have no environment cost.",
        (),
        "Trace the tool's executions, or set its rate in checks.tool_rates to 0.",
    ),
}

_RUNS = """
    is_run AND hour >= {hour:UInt32} AND first_seen >= {since:Int64} AND first_seen < {until:Int64}
    AND ({agent:String} = '' OR agent = {agent:String})
"""
# Every run also counts under the gap '', which gives the agent's total. There may be as many agents as runs,
# so until they are cut to the busiest, only aggregates with small states are used.
_COUNTS = f"""
    SELECT toString(agent) AS name, groupArray((gap, toString(model), runs, closed, example)) AS counts,
        sumIf(runs, gap = '') AS total
    FROM (
        SELECT agent, gap, model, count() AS runs, countIf(state != 'open') AS closed,
            max(trace_id) AS example
        FROM summaries FINAL
        ARRAY JOIN arrayConcat(
            [''],
            gaps,
            if(score_details IN ('', '[]'), ['{Gap.NO_SCORES}'], []),
            if(position(score_details, '"quality":null') > 0, ['{Gap.UNKNOWN_SCORE_SCALE}'], []),
            if(orphans > 0 AND state != 'open', ['{Gap.ORPHANS}'], [])
        ) AS gap
        WHERE {_RUNS} GROUP BY agent, gap, model
    ) GROUP BY agent
"""
# Agents whose names hold an id are listed as one, under their pattern.
_BUSIEST = f"""
    WITH {pattern_of("name")} AS pattern, arrayFirst(
        (head, size) -> startsWith(name, head) AND lengthUTF8(name) = size,
        {{starts:Array(String)}}, {{lengths:Array(UInt32)}}
    ) AS start
    SELECT multiIf(total > {FEW_RUNS}, name, has({{patterns:Array(String)}}, pattern), pattern,
            start != '', concat(start, '<id>'), name) AS listed,
        groupArrayArray(counts) AS all_counts
    FROM ({_COUNTS}) GROUP BY listed ORDER BY sum(total) DESC, listed LIMIT {_MOST_AGENTS}
"""
_AGENTS = f"""
    SELECT listed, each.1, sum(each.3), sum(each.4), topKWeighted(3)(each.2, each.3), max(each.5)
    FROM ({_BUSIEST}) ARRAY JOIN all_counts AS each GROUP BY listed, each.1
"""


@dataclass(frozen=True, kw_only=True)
class BlindSpot:
    gap: Gap
    runs: int
    problem: str
    blinds: tuple[Kind, ...]
    """The findings that may be missed in these runs."""
    fix: str
    models: list[str]
    """The commonest in these runs."""
    example: str
    """A trace id."""


@dataclass(frozen=True, kw_only=True)
class AgentCoverage:
    agent: str
    runs: int
    blind_spots: list[BlindSpot]


@dataclass(frozen=True, kw_only=True)
class Coverage:
    agents: list[AgentCoverage]
    """Those with the most runs, by name."""
    ids_in_names: list[IdInName]
    clock_skews: list[ClockSkew]


def coverage(
    store: Store, since: int = 0, until: int = _END_OF_TIME, *, agent: str = "", limits: Values = None
) -> Coverage:
    """Over the runs that first arrived in the period. Ids in names are not sought for a single agent."""
    values: dict[str, Any] = {"hour": since // HOUR, "since": since, "until": until, "agent": agent}
    with_ids = [] if agent else ids_in_names(store, _RUNS, values, limits)
    of_agents = [each for each in with_ids if each.attribute in ("agent", "service")]
    listed_as_one = {
        "patterns": [pattern for each in of_agents for pattern in each.patterns],
        "starts": [start for each in of_agents for start, _ in each.starts],
        "lengths": [length for each in of_agents for _, length in each.starts],
    }
    rows = store.rows(_AGENTS, values | listed_as_one, limits)
    return Coverage(
        agents=[_agent(name, [row[1:] for row in own]) for name, own in groupby(sorted(rows), itemgetter(0))],
        ids_in_names=with_ids,
        clock_skews=clock_skews(store, _RUNS, values, limits),
    )


def _agent(name: str, gaps: list[tuple[Any, ...]]) -> AgentCoverage:
    """`gaps` are rows of `_AGENTS` without the name. The first is the agent's total."""
    _, total, finished, _, _ = gaps[0]
    spots = [
        _blind_spot(Gap(gap), runs, models, example)
        for gap, runs, _, models, example in gaps
        if gap in _ADVICE
        and runs >= _ADVICE[Gap(gap)].least_share * (finished if gap == Gap.ORPHANS else total)
    ]
    return AgentCoverage(agent=name, runs=total, blind_spots=sorted(spots, key=lambda spot: -spot.runs))


def _blind_spot(gap: Gap, runs: int, models: list[str], example: str) -> BlindSpot:
    problem, blinds, fix, _ = _ADVICE[gap]
    named = [model for model in models if model]
    if len(named) == 1:
        fix = fix.replace("models.<name>", f"models.{named[0]}")
    return BlindSpot(
        gap=gap, runs=runs, problem=problem, blinds=blinds, fix=fix, models=named, example=example
    )
