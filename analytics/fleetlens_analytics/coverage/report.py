"""Builds the coverage report: what each agent's spans lack, which detectors that affects, and the fix."""

from collections.abc import Set
from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple

from fleetlens_analytics.coverage.clock_skews import ClockSkew, clock_skews
from fleetlens_analytics.coverage.ids_in_names import IdInName, ids_in_names
from fleetlens_analytics.detectors.registry import kinds_blinded_by
from fleetlens_analytics.runs.gaps import Gap
from fleetlens_core.clock import END_OF_TIME
from fleetlens_core.model.kinds import Kind
from fleetlens_core.queries.summaries.coverage import GapCount, Period, agents_without_runs, gap_counts
from fleetlens_core.settings.ceilings import OTHER_AGENTS
from fleetlens_core.store import Store, Values


class _Advice(NamedTuple):
    problem: str
    fix: str
    min_share: float = 0
    """Report the gap only if this share of the agent's runs have it. Rarer cases are not a set-up mistake."""


_CAPTURE = (
    "Turn on content capture in the instrumentation."
    " To have Fleetlens analyse the content without storing it, set redaction.store_content to false."
)
_ADVICE = {
    Gap.NO_MODEL_CALLS: _Advice(
        "No span is recognised as a model call.",
        "Instrument the model's client, or map your own spans with the setting attributes.kinds.",
        min_share=0.5,
    ),
    Gap.NO_TOKEN_COUNTS: _Advice(
        "Model calls have no input token count, so tokens and cost are missing or too low.",
        "Send gen_ai.usage.input_tokens, or name your attribute in attributes.input_tokens."
        " When streaming from OpenAI, set stream_options.include_usage.",
    ),
    Gap.NO_TOOL_CONTENT: _Advice(
        "Tool arguments and results are not recorded, so Fleetlens cannot tell whether a call repeats.",
        _CAPTURE,
    ),
    Gap.NO_REPLY_CONTENT: _Advice(
        "The model's replies are not recorded, so Fleetlens cannot see symptoms such as refusals,"
        " critiques or claims of success.",
        _CAPTURE,
    ),
    Gap.UNKNOWN_WINDOW: _Advice(
        "The model's context window is not known.",
        "Set models.<name>.context_window.",
    ),
    Gap.NO_ERROR_MESSAGE: _Advice(
        "The provider refused a model call, and the span does not say why.",
        "Record the provider's error as the span's status message or as an exception event.",
    ),
    Gap.NO_RESPONSE_MODEL: _Advice(
        "Model calls do not say which model answered.",
        "Send gen_ai.response.model or model.checkpoint on model calls.",
    ),
    Gap.NO_PROMPT_PREFIX: _Advice(
        "Model calls have neither cached token counts nor input messages.",
        "Send gen_ai.usage.cache_read.input_tokens or gen_ai.input.messages.",
    ),
    Gap.UNKNOWN_PRICE: _Advice(
        "The model's price is not known, so these runs have no cost.",
        "Set models.<name>.input_price and output_price.",
    ),
    Gap.NO_SCORES: _Advice(
        "No run has a score, so wrong answers that look fine are not seen.",
        "Send gen_ai.evaluation.result events, POST /api/v1/scores, or let a model score runs with the"
        " setting judges. The fewer runs are scored, the larger a loss must be before it is found.",
        min_share=1,
    ),
    Gap.UNKNOWN_SCORE_SCALE: _Advice(
        "A score is outside its range or has an unknown label. It is shown, but does not count as quality.",
        "Set scores.<name>.min and max, or scores.<name>.labels.",
    ),
    Gap.DROPPED_ATTRIBUTES: _Advice(
        "The SDK dropped span attributes. The last calls of a long run may lack token counts and replies.",
        "Raise OTEL_SPAN_ATTRIBUTE_COUNT_LIMIT in the agent from its default of 128, for example to 10000.",
    ),
    Gap.ONE_TRACE_PER_CALL: _Advice(
        "Each model call is a separate trace, so Fleetlens cannot see which calls belong to one run.",
        "Open a span around the agent's whole task, so that its calls share a trace.",
        min_share=0.5,
    ),
    Gap.ORPHANS: _Advice(
        "Many finished runs have spans whose parent never arrived. Likely causes are head sampling,"
        " a full export queue, or processes that exit without flushing."
        " Symptoms are unknown unless the final reply arrived.",
        "Set OTEL_TRACES_SAMPLER=always_on in every service, and shut the tracer provider down on exit."
        " If a caller exports no spans, list the service that it calls in sampling.entry_points.",
        min_share=0.2,
    ),
    Gap.UNEXPLAINED_FAILURE: _Advice(
        "Runs fail with no error type or message, so failures of the environment are blamed on the model.",
        "Set error.type, or record the exception, on the span that fails.",
        min_share=0.01,
    ),
    Gap.NO_NODE: _Advice(
        "Runs that their environment failed do not name their node, so a bad node looks like a bad tool.",
        "Send k8s.node.name, or name your attribute in dimensions.node.",
        min_share=0.01,
    ),
    Gap.NO_SPLIT: _Advice(
        "Runs name a data set but not its split.",
        "Send dataset.split together with dataset.hash.",
    ),
    Gap.NO_TASK_IDENTITY: _Advice(
        "Runs name a split, but have neither a task id nor a first input.",
        "Send task.id, or turn on content capture in the instrumentation.",
    ),
    Gap.NO_ACTIONS: _Advice(
        "Runs name the message that they handle, but do not show which tools they call.",
        "Trace tool executions, or turn on content capture in the instrumentation.",
    ),
    Gap.NO_TOOL_SPANS: _Advice(
        "A tool has an hourly rate but no spans, so the environment cost of these runs is not known.",
        "Trace the tool's executions, or set its rate in checks.tool_rates to 0.",
    ),
    Gap.UNCHECKED_CEILING: _Advice(
        "A ceiling cannot be fully checked, because prices, token counts or tool calls are missing.",
        "Fix this agent's gap in prices, token counts or tools, or set a ceiling on llm_calls or duration.",
    ),
}


@dataclass(frozen=True, kw_only=True)
class BlindSpot:
    gap: Gap
    runs: int
    problem: str
    blinds: tuple[Kind, ...]
    """The kinds of finding that may be missed in these runs."""
    fix: str
    models: list[str]
    """The most common models in these runs."""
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
    """The agents with the most runs, sorted by name."""
    ids_in_names: list[IdInName]
    clock_skews: list[ClockSkew]
    unused_ceilings: list[str]
    """The names under the setting `ceilings` that are the agent of no run."""


def coverage(
    store: Store,
    since: int = 0,
    until: int = END_OF_TIME,
    *,
    agent: str = "",
    ceilings: Set[str] = frozenset(),
    limits: Values = None,
) -> Coverage:
    """Report on the runs that first arrived in the period. A report on one agent has no `ids_in_names`.

    `ceilings` are the names under the setting `ceilings`.
    """
    with_ceilings = {name for name in ceilings if name != OTHER_AGENTS and agent in ("", name)}
    period = Period(since, until, agent)
    with_ids = [] if agent else ids_in_names(store, period, limits)
    # Agents whose names hold an id are listed as one agent, under their pattern.
    of_agents = [entry for entry in with_ids if entry.attribute in ("agent", "service")]
    patterns = [pattern for entry in of_agents for pattern in entry.patterns]
    starts = [start for entry in of_agents for start in entry.starts]
    counts = gap_counts(store, period, patterns, starts, limits)
    return Coverage(
        agents=[_agent_coverage(*own) for _, own in groupby(counts, lambda count: count.agent)],
        ids_in_names=with_ids,
        clock_skews=clock_skews(store, period, limits),
        unused_ceilings=agents_without_runs(store, period, with_ceilings, limits),
    )


def _agent_coverage(total: GapCount, *counts: GapCount) -> AgentCoverage:
    spots = []
    for count in counts:
        # An open run's parents may still arrive, so orphans are measured against the closed runs.
        runs = total.closed_runs if count.gap == Gap.ORPHANS else total.runs
        if count.gap in _ADVICE and count.runs >= _ADVICE[Gap(count.gap)].min_share * runs:
            spots.append(_blind_spot(count))
    spots.sort(key=lambda spot: -spot.runs)
    return AgentCoverage(agent=total.agent, runs=total.runs, blind_spots=spots)


def _blind_spot(count: GapCount) -> BlindSpot:
    gap, models = Gap(count.gap), [model for model in count.models if model]
    problem, fix, _ = _ADVICE[gap]
    if len(models) == 1:
        fix = fix.replace("models.<name>", f"models.{models[0]}")
    return BlindSpot(
        gap=gap,
        runs=count.runs,
        problem=problem,
        blinds=kinds_blinded_by(gap),
        fix=fix,
        models=models,
        example=count.example_trace,
    )
