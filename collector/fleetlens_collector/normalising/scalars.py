"""A step's plain columns, from the span's fields and the facts picked from its attributes."""

from functools import cache

import polars as pl

from fleetlens_collector.normalising.usage import usage_stages, whole_number
from fleetlens_core.clock import DAY, EARLIEST_PLAUSIBLE
from fleetlens_core.conventions.convention import Fact
from fleetlens_core.model.step import StepKind

LONGEST_NAME = 256
LONGEST_MESSAGE = 2000
_CUT_MARKER = "...[cut]"
_PARENT_IS_REMOTE = 0x200

ANSWER_TOOLS = ("final_answer", "final_result")
"""Frameworks have the model call these to end a run. That is a reply, not work."""

_FINISH_REASONS = {
    "stop": ("end_turn", "stop_sequence", "complete", "completed", "eos", "eos_token"),
    "tool_calls": ("tool_call", "tool_use", "function_call"),
    "length": ("max_tokens", "max_output_tokens", "model_length"),
    "context_window": ("model_context_window_exceeded", "context_length_exceeded"),
    "content_filter": ("content_filtered", "safety", "refusal", "guardrail_intervened", "recitation"),
    "step_limit": ("limit_turns", "max_turns", "max_steps", "max_iterations"),
}
_USUAL_REASON = {spelling: reason for reason, spellings in _FINISH_REASONS.items() for spelling in spellings}

# Vercel adds the API to the provider's name.
_API_SUFFIX = r"\.(chat|responses|messages|completion|generative-ai)$"
_AROUND_A_TOOLS_NAME = r"^execute_tool |\.(__call__|acall)$"


def cut(text: pl.Expr, longest: int = LONGEST_NAME) -> pl.Expr:
    head = text.str.head(longest)
    return pl.when(head.str.len_bytes() < text.str.len_bytes()).then(head + _CUT_MARKER).otherwise(text)


def _finish_reason(sent: pl.Expr) -> pl.Expr:
    """The first of a list, in the usual spelling. Enum members come as `FinishReason.STOP`."""
    word = sent.str.extract(r"(?:\w+\.)?([\w-]+)").str.to_lowercase().str.replace_all("-", "_", literal=True)
    return word.replace(_USUAL_REASON)


def with_scalars(spans: pl.DataFrame) -> pl.DataFrame:
    plan = spans.lazy()
    for stage in _stages():
        plan = plan.with_columns(stage)
    return plan.collect()


@cache
def _stages() -> list[list[pl.Expr]]:
    """Built once, as that takes longer than applying them to a small batch."""
    kind, tool = pl.col("kind"), pl.col(Fact.TOOL)
    declared = pl.col(Fact.KIND).str.split_exact(" ", 1)
    # Langfuse's metadata values are JSON, quotes included.
    quoted = (Fact.AGENT, Fact.SESSION_ID, Fact.MODEL, Fact.PROVIDER, Fact.TOOL_CALL_ID)
    own_name = pl.col("name").str.replace_all(_AROUND_A_TOOLS_NAME, "")
    return [
        *usage_stages(),
        [
            whole_number(Fact.HTTP_STATUS, 999),
            whole_number(Fact.MAX_STEPS, 10**9),
            pl.col(quoted).str.strip_chars('"'),
            *_times(),
            pl.coalesce(_unlisted_call(), declared.struct[1], _implied_kind()).alias("kind"),
            declared.struct[0].alias("dialect"),
            _finish_reason(pl.coalesce(Fact.FINISH_REASON, "choice_finish_reason")),
            pl.col(Fact.COMPACTED).str.to_lowercase() == "true",
            ((pl.col("flags") & _PARENT_IS_REMOTE) != 0).alias("parent_remote"),
            pl.col("scope_name").alias("instrumentation"),
        ],
        [
            pl.col(Fact.PROVIDER).str.replace(_API_SUFFIX, ""),
            pl.when(kind == StepKind.TOOL).then(pl.coalesce(tool, own_name)),
        ],
        [pl.when(tool.is_in(ANSWER_TOOLS)).then(pl.lit(StepKind.CHAIN.value)).otherwise(kind).alias("kind")],
    ]


def _unlisted_call() -> pl.Expr:
    """The conventions let emitters name their own operations. Only a model gives a reply its id and size."""
    unlisted = pl.col(Fact.KIND).is_in([f"genai {StepKind.CHAIN}", f"openllmetry {StepKind.CHAIN}"])
    replied = pl.col(Fact.RESPONSE_ID).is_not_null() & (pl.col(Fact.OUTPUT_TOKENS) > 0)
    return pl.when(unlisted & replied).then(pl.lit(StepKind.LLM.value))


def _implied_kind() -> pl.Expr:
    """For emitters that predate `gen_ai.operation.name`, or leave it out."""
    has_model = pl.col(Fact.MODEL).is_not_null() | pl.col(Fact.RESPONSE_MODEL).is_not_null()
    has_usage = pl.col(Fact.INPUT_TOKENS).is_not_null() | pl.col(Fact.OUTPUT_TOKENS).is_not_null()
    embeds = pl.col(Fact.MODEL).str.contains("embed|rerank")
    name = pl.col("name")
    implied = [
        (StepKind.CHAIN, embeds),
        (StepKind.AGENT, name.str.starts_with("invoke_agent")),
        (StepKind.TOOL, name.str.starts_with("execute_tool ")),
        (StepKind.LLM, has_model | has_usage),
        (StepKind.TOOL, pl.col(Fact.TOOL).is_not_null()),
        (StepKind.AGENT, pl.col(Fact.AGENT).is_not_null() & name.str.contains("(?i)agent")),
    ]
    choices = (pl.when(holds).then(pl.lit(kind.value)) for kind, holds in implied)
    return pl.coalesce(*choices, pl.lit(StepKind.OTHER.value))


def _times() -> list[pl.Expr]:
    """The columnar form of `clock.plausible`. One believable time stands in for the other."""

    def believed(instant: pl.Expr) -> pl.Expr:
        return pl.when(instant.is_between(EARLIEST_PLAUSIBLE, pl.col("received_at") + DAY)).then(instant)

    start, end = (pl.col(column).cast(pl.Int64, strict=False) for column in ("start", "end"))
    started_at = pl.coalesce(believed(start), believed(end), "received_at")
    both_replaced = believed(start).is_null() & believed(end).is_null() & (start > 0) & (end >= start)
    return [
        started_at.alias("started_at"),
        pl.max_horizontal(started_at, believed(end)).alias("ended_at"),
        pl.when(both_replaced).then(start).otherwise(0).alias("sent_start"),
        pl.when(both_replaced).then(end).otherwise(0).alias("sent_end"),
    ]
