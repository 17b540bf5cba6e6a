"""What each gap means, and how to close it."""

from collections.abc import Sequence
from typing import NamedTuple

from fleetlens_analytics.runs.gaps import Gap
from fleetlens_core.conventions.switches import Need, switch_for


class Advice(NamedTuple):
    problem: str
    fix: str
    min_share: float = 0
    """Report the gap only if this share of the agent's runs have it. Rarer cases are not a set-up mistake."""
    need: Need | None = None
    """What to turn on. If the instrumentation's switch for it is known, the fix names it."""


_CAPTURE = "Turn on content capture in the instrumentation."
_WITHOUT_STORING = (
    "To have Fleetlens analyse the content without storing it, set redaction.store_content to false."
)

ADVICE = {
    Gap.NO_MODEL_CALLS: Advice(
        "No span is recognised as a model call.",
        "Instrument the model's client, or map your own spans with the setting attributes.kinds.",
        min_share=0.5,
        need=Need.CALLS,
    ),
    Gap.NO_TOKEN_COUNTS: Advice(
        "Model calls have no input token count, so tokens and cost are missing or too low.",
        "Send gen_ai.usage.input_tokens, or name your attribute in attributes.input_tokens."
        " When streaming from OpenAI, set stream_options.include_usage.",
        need=Need.USAGE,
    ),
    Gap.NO_OUTPUT_TOKENS: Advice(
        "Model calls have no output token count, so tokens and cost are missing or too low.",
        "Send gen_ai.usage.output_tokens, or name your attribute in attributes.output_tokens.",
        need=Need.USAGE,
    ),
    Gap.NO_CACHE_COUNTS: Advice(
        "Model calls do not say how much input was cached, so their cost is an upper bound.",
        "Send gen_ai.usage.cache_read.input_tokens, even when it is 0, or name your attribute in"
        " attributes.cache_read_tokens. If nothing is cached, set models.<name>.input_price.",
        min_share=0.2,
    ),
    Gap.ONLY_TOTALS: Advice(
        "Token counts are totals for a whole agent or tool loop, so the size of a prompt is not known.",
        "Record a span with token counts for each model call, as by instrumenting the model's client.",
        need=Need.CALLS,
    ),
    Gap.NO_TOOL_CONTENT: Advice(
        "Tool arguments and results are not recorded, so Fleetlens cannot tell whether a call repeats.",
        _CAPTURE,
        need=Need.TOOL_CONTENT,
    ),
    Gap.NO_TOOL_ARGUMENTS: Advice(
        "Tools have results but no arguments, so Fleetlens cannot tell whether a call repeats.",
        "Send gen_ai.tool.call.arguments, or name your attribute in attributes.arguments.",
        min_share=0.5,
        need=Need.TOOL_CONTENT,
    ),
    Gap.NO_TOOL_RESULTS: Advice(
        "Tools have arguments but no results, so Fleetlens cannot tell a loop from progress.",
        "Send gen_ai.tool.call.result, or name your attribute in attributes.result.",
        min_share=0.2,
        need=Need.TOOL_CONTENT,
    ),
    Gap.NO_REPLY_CONTENT: Advice(
        "The model's replies are not recorded, so Fleetlens cannot see symptoms such as refusals,"
        " critiques or claims of success.",
        _CAPTURE,
        need=Need.MESSAGES,
    ),
    Gap.UNKNOWN_WINDOW: Advice(
        "The model's context window is not known.",
        "Set models.<name>.context_window.",
    ),
    Gap.NO_ERROR_MESSAGE: Advice(
        "The provider refused a model call, and the span does not say why.",
        "Record the provider's error as the span's status message or as an exception event.",
    ),
    Gap.NO_RESPONSE_MODEL: Advice(
        "Model calls do not say which model answered.",
        "Send gen_ai.response.model or model.checkpoint on model calls.",
    ),
    Gap.NO_PROMPT_PREFIX: Advice(
        "Model calls have neither cached token counts nor input messages.",
        "Send gen_ai.usage.cache_read.input_tokens or gen_ai.input.messages.",
    ),
    Gap.UNKNOWN_PRICE: Advice(
        "The model's price is not known, so these runs have no cost.",
        "Set models.<name>.input_price and output_price.",
    ),
    Gap.UNKNOWN_TIER_PRICE: Advice(
        "Calls used a service tier whose price is not known, so their cost is not exact.",
        "Set models.<name>.tier_factors, such as {flex: 0.5}.",
    ),
    Gap.NO_SCORES: Advice(
        "No run has a score, so wrong answers that look fine are not seen.",
        "Send gen_ai.evaluation.result events, POST /api/v1/scores, or let a model score runs with the"
        " setting judges. The fewer runs are scored, the larger a loss must be before it is found.",
        min_share=1,
    ),
    Gap.UNKNOWN_SCORE_SCALE: Advice(
        "A score is outside its range or has an unknown label. It is shown, but does not count as quality.",
        "Set scores.<name>.min and max, or scores.<name>.labels.",
    ),
    Gap.DROPPED_ATTRIBUTES: Advice(
        "The SDK dropped span attributes. The last calls of a long run may lack token counts and replies.",
        "Raise OTEL_SPAN_ATTRIBUTE_COUNT_LIMIT in the agent from its default of 128, for example to 10000.",
    ),
    Gap.ONE_TRACE_PER_CALL: Advice(
        "Each model call is a separate trace, so Fleetlens cannot see which calls belong to one run.",
        "Open a span around the agent's whole task, so that its calls share a trace.",
        min_share=0.5,
    ),
    Gap.ORPHANS: Advice(
        "Many finished runs have spans whose parent never arrived. Likely causes are head sampling,"
        " a full export queue, or processes that exit without flushing."
        " Symptoms are unknown unless the final reply arrived.",
        "Set OTEL_TRACES_SAMPLER=always_on in every service, and shut the tracer provider down on exit."
        " If a caller exports no spans, list the service that it calls in sampling.entry_points.",
        min_share=0.2,
    ),
    Gap.UNEXPLAINED_FAILURE: Advice(
        "Runs fail with no error type or message, so failures of the environment are blamed on the model.",
        "Set error.type, or record the exception, on the span that fails.",
        min_share=0.01,
    ),
    Gap.NO_NODE: Advice(
        "Runs that their environment failed do not name their node, so a bad node looks like a bad tool.",
        "Send k8s.node.name, or name your attribute in dimensions.node.",
        min_share=0.01,
    ),
    Gap.NO_SPLIT: Advice(
        "Runs name a data set but not its split.",
        "Send dataset.split together with dataset.hash.",
    ),
    Gap.NO_TASK_IDENTITY: Advice(
        "Runs name a split, but have neither a task id nor a first input.",
        "Send task.id, or turn on content capture in the instrumentation.",
    ),
    Gap.NO_ACTIONS: Advice(
        "Runs name the message that they handle, but do not show which tools they call.",
        "Trace tool executions, or turn on content capture in the instrumentation.",
    ),
    Gap.NO_TOOL_SPANS: Advice(
        "A tool has an hourly rate but no spans, so the environment cost of these runs is not known.",
        "Trace the tool's executions, or set its rate in checks.tool_rates to 0.",
    ),
    Gap.UNCHECKED_CEILING: Advice(
        "A ceiling cannot be fully checked, because prices, token counts or tool calls are missing.",
        "Fix this agent's gap in prices, token counts or tools, or set a ceiling on llm_calls or duration.",
    ),
}


def fix_for(gap: Gap, scopes: Sequence[str]) -> str:
    """Return the fix for a gap that the instrumentations with these scope names left."""
    _, general, _, need = ADVICE[gap]
    if need is None:
        return general
    switches = [switch_for(scope, need) for scope in scopes]
    is_content = need in (Need.MESSAGES, Need.TOOL_CONTENT)
    # Missing usage has other causes than a switch, so the general advice stays.
    rest = [] if is_content and switches and all(switches) else [general]
    return " ".join(
        [*dict.fromkeys(filter(None, switches)), *rest, *([_WITHOUT_STORING] if is_content else [])]
    )
