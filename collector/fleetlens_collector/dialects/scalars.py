"""A step's plain columns, from the span's fields and the facts picked from its attributes."""

import polars as pl

from fleetlens_collector.dialects.dialect import Fact
from fleetlens_collector.dialects.usage import whole_number, with_usage
from fleetlens_core.clock import DAY, EARLIEST_PLAUSIBLE
from fleetlens_core.rows.step import StepKind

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


def cut(text: pl.Expr, longest: int = LONGEST_NAME) -> pl.Expr:
    head = text.str.head(longest)
    return pl.when(head.str.len_bytes() < text.str.len_bytes()).then(head + _CUT_MARKER).otherwise(text)


def finish_reason(sent: pl.Expr) -> pl.Expr:
    """The first of a list, in the usual spelling. Enum members come as `FinishReason.STOP`."""
    word = sent.str.extract(r"(?:\w+\.)?([\w-]+)").str.to_lowercase().str.replace_all("-", "_", literal=True)
    return word.replace(_USUAL_REASON)


def with_scalars(spans: pl.DataFrame) -> pl.DataFrame:
    kind, tool = pl.col("kind"), pl.col(Fact.TOOL)
    declared = pl.col(Fact.KIND).str.split_exact(" ", 1)
    # Langfuse's metadata values are JSON, quotes included.
    quoted = (Fact.AGENT, Fact.SESSION_ID, Fact.MODEL, Fact.PROVIDER, Fact.TOOL_CALL_ID)
    return (
        with_usage(spans.lazy())
        .with_columns(
            whole_number(Fact.HTTP_STATUS, 999),
            *(pl.col(fact).str.strip_chars('"') for fact in quoted),
            *_times(),
            kind=pl.coalesce(declared.struct[1], _implied_kind()),
            dialect=declared.struct[0],
            finish_reason=finish_reason(pl.coalesce(Fact.FINISH_REASON, "choice_finish_reason")),
            compacted=pl.col(Fact.COMPACTED).str.to_lowercase() == "true",
            parent_remote=(pl.col("flags") & _PARENT_IS_REMOTE) != 0,
            instrumentation=pl.col("scope_name"),
        )
        .with_columns(
            pl.col(Fact.PROVIDER).str.replace(_API_SUFFIX, ""),
            tool=pl.when(kind == StepKind.TOOL).then(
                pl.coalesce(tool, pl.col("name").str.strip_prefix("execute_tool "))
            ),
        )
        .with_columns(
            kind=pl.when(tool.is_in(ANSWER_TOOLS)).then(pl.lit(StepKind.CHAIN.value)).otherwise(kind)
        )
        .collect()
    )


def _implied_kind() -> pl.Expr:
    """For emitters that predate `gen_ai.operation.name`, or leave it out."""
    has_model = pl.col(Fact.MODEL).is_not_null() | pl.col(Fact.RESPONSE_MODEL).is_not_null()
    has_usage = pl.col(Fact.INPUT_TOKENS).is_not_null() | pl.col(Fact.OUTPUT_TOKENS).is_not_null()
    embeds = pl.col(Fact.MODEL).str.contains("embed|rerank")
    implied = {
        StepKind.CHAIN: embeds,
        StepKind.LLM: has_model | has_usage,
        StepKind.TOOL: pl.col(Fact.TOOL).is_not_null(),
        StepKind.AGENT: pl.col(Fact.AGENT).is_not_null() & pl.col("name").str.contains("(?i)agent"),
    }
    choices = (pl.when(holds).then(pl.lit(kind.value)) for kind, holds in implied.items())
    return pl.coalesce(*choices, pl.lit(StepKind.OTHER.value))


def _times() -> list[pl.Expr]:
    """The columnar form of `clock.plausible`. One believable time stands in for the other."""

    def believed(column: str) -> pl.Expr:
        instant = pl.col(column).cast(pl.Int64, strict=False)
        return pl.when(instant.is_between(EARLIEST_PLAUSIBLE, pl.col("received_at") + DAY)).then(instant)

    started_at = pl.coalesce(believed("start"), believed("end"), "received_at")
    return [started_at.alias("started_at"), pl.max_horizontal(started_at, believed("end")).alias("ended_at")]
