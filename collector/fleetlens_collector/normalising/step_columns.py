"""Computes a step's kind, times and names from the attribute values picked for its span."""

from enum import StrEnum
from functools import cache

import polars as pl

from fleetlens_collector.normalising.token_counts import number, token_stages, whole_number
from fleetlens_core.clock import DAY, EARLIEST_PLAUSIBLE
from fleetlens_core.conventions import vocabulary
from fleetlens_core.conventions.convention import Fact
from fleetlens_core.conventions.registry import CODING_AGENTS, CONVENTIONS
from fleetlens_core.model.step import RETRIEVAL, LoggedAs, StepKind, TraceSource

MAX_NAME_CHARS = 256
MAX_MESSAGE_CHARS = 2000

_TRUNCATION_MARKER = "...[cut]"
_PARENT_IS_REMOTE = 0x200  # a bit in a span's flags
_MAIN_THREAD = "|".join(f"^{start}" for agent in CODING_AGENTS.values() for start in agent.main_threads)
_MAX_COST = 10**6  # US dollars


def with_step_columns(spans: pl.DataFrame) -> pl.DataFrame:
    """Convert the text columns that the normaliser picked into the typed columns of a step."""
    for stage in _stages():
        spans = spans.with_columns(stage)
    return spans


def truncate(text: pl.Expr, max_chars: int = MAX_NAME_CHARS) -> pl.Expr:
    head = text.str.head(max_chars)
    too_long = head.str.len_bytes() < text.str.len_bytes()
    return pl.when(too_long).then(head + _TRUNCATION_MARKER).otherwise(text)


@cache
def _stages() -> list[list[pl.Expr]]:
    """Return lists of expressions. Each list may use the columns that the lists before it computed.

    The result is cached, because building the expressions takes longer than running them on a small batch.
    """
    kind, tool = pl.col("kind"), pl.col(Fact.TOOL)
    declared = pl.col("declared_kind").str.split_exact(" ", 1)
    convention_name, declared_kind = declared.struct[0], declared.struct[1]
    # Some SDKs write these values as JSON strings, with the quotes.
    quoted = (Fact.AGENT, Fact.SESSION_ID, Fact.USER_ID, Fact.MODEL, Fact.PROVIDER, Fact.TOOL_CALL_ID)
    # Patterns are slow, so only the names that are needed are searched.
    unnamed_tool = pl.when((kind == StepKind.TOOL) & tool.is_null()).then("name")
    tool_in_span_name = unnamed_tool.str.replace_all(vocabulary.TOOL_SPAN_DECORATION, "")
    is_answer = tool.is_in(vocabulary.ANSWER_TOOLS)
    return [
        *token_stages(),
        [
            whole_number(Fact.HTTP_STATUS, 999),
            whole_number(Fact.MAX_STEPS, 10**9),
            number(Fact.STATED_COST, _MAX_COST),
            pl.col(Fact.SERVICE_TIER).str.to_lowercase(),
            pl.col(quoted).str.strip_chars('"'),
            *_times(),
            pl.coalesce(_custom_model_call(), declared_kind, _inferred_kind()).alias("kind"),
            pl.coalesce("coding_agent", convention_name).alias("dialect"),
            pl.when(~pl.col(Fact.THREAD).str.contains(_MAIN_THREAD)).then(Fact.THREAD).alias(Fact.THREAD),
            _one_of(Fact.LOGGED_AS, LoggedAs),
            _one_of(Fact.TRACE_SOURCE, TraceSource),
            _finish_reason(pl.coalesce(Fact.FINISH_REASON, "choice_finish_reason")),
            pl.col(Fact.COMPACTED).str.to_lowercase() == "true",
            ((pl.col("flags") & _PARENT_IS_REMOTE) != 0).alias("parent_remote"),
            _has(Fact.GRAPH_NODE).alias("in_graph"),
            pl.col("scope_name").alias("instrumentation"),
        ],
        [
            pl.col(Fact.PROVIDER).str.replace(vocabulary.PROVIDER_API_SUFFIX, ""),
            pl.when(kind == StepKind.TOOL)
            .then(pl.coalesce(tool, tool_in_span_name))
            .when(pl.col("declared_kind").str.ends_with(RETRIEVAL))
            .then(pl.lit(RETRIEVAL)),
        ],
        [pl.when(is_answer).then(pl.lit(StepKind.CHAIN.value)).otherwise(kind).alias("kind")],
    ]


def _one_of(column: str, values: type[StrEnum]) -> pl.Expr:
    return pl.when(pl.col(column).is_in([each.value for each in values])).then(column).alias(column)


def _finish_reason(sent: pl.Expr) -> pl.Expr:
    """Return the standard spelling. The value may be a list, or an enum member like `FinishReason.STOP`."""
    word = sent.str.extract(r"(?:\w+\.)?([\w-]+)").str.to_lowercase().str.replace_all("-", "_", literal=True)
    return word.replace(vocabulary.STANDARD_FINISH_REASONS)


def _custom_model_call() -> pl.Expr:
    """Recognise a model call under an unknown operation name, by its usage and its model or response id."""
    unknown = [f"{each.name} {StepKind.CHAIN}" for each in CONVENTIONS if each.has_custom_operations]
    replied = _has(Fact.RESPONSE_ID) & (pl.col(Fact.OUTPUT_TOKENS) > 0)
    used_model = _has(Fact.MODEL, Fact.RESPONSE_MODEL) & _has(Fact.INPUT_TOKENS, Fact.OUTPUT_TOKENS)
    is_call = pl.col("declared_kind").is_in(unknown) & (replied | used_model) & ~_generates_nothing()
    return pl.when(is_call).then(pl.lit(StepKind.LLM.value))


def _has(*facts: Fact) -> pl.Expr:
    return pl.any_horizontal(pl.col(facts).is_not_null())


def _generates_nothing() -> pl.Expr:
    matches = pl.col(Fact.OPERATION, Fact.MODEL, Fact.RESPONSE_MODEL).str.contains(
        vocabulary.NOT_A_CALL_PATTERN
    )
    return pl.any_horizontal(matches.fill_null(False))


def _inferred_kind() -> pl.Expr:
    """Infer the kind of a span that declares none, from its name and from which facts it has."""
    name = pl.when(pl.col("declared_kind").is_null()).then("name")
    rules = [
        (StepKind.CHAIN, _generates_nothing()),
        # A coding agent's inner spans repeat the names of the model and the tool.
        (StepKind.OTHER, pl.col("coding_agent").is_not_null() & ~_has(Fact.INPUT_TOKENS, Fact.OUTPUT_TOKENS)),
        (StepKind.AGENT, name.str.starts_with(vocabulary.AGENT_SPAN_PREFIX)),
        (StepKind.TOOL, name.str.starts_with(vocabulary.TOOL_SPAN_PREFIX)),
        (StepKind.LLM, _has(Fact.MODEL, Fact.RESPONSE_MODEL, Fact.INPUT_TOKENS, Fact.OUTPUT_TOKENS)),
        (StepKind.TOOL, _has(Fact.TOOL)),
        (StepKind.AGENT, _has(Fact.AGENT) & name.str.contains("(?i)agent")),
    ]
    choices = (pl.when(matches).then(pl.lit(kind.value)) for kind, matches in rules)
    return pl.coalesce(*choices, pl.lit(StepKind.OTHER.value))


def _times() -> list[pl.Expr]:
    """Apply the rule of `clock.plausible` to the start and end columns.

    If only one of the two times is plausible, it is used for both. If neither is, the arrival time is used.
    """

    def if_plausible(instant: pl.Expr) -> pl.Expr:
        return pl.when(instant.is_between(EARLIEST_PLAUSIBLE, pl.col("received_at") + DAY)).then(instant)

    start, end = (pl.col(column).cast(pl.Int64, strict=False) for column in ("start", "end"))
    started_at = pl.coalesce(if_plausible(start), if_plausible(end), "received_at")
    both_replaced = if_plausible(start).is_null() & if_plausible(end).is_null() & (start > 0) & (end >= start)
    return [
        started_at.alias("started_at"),
        pl.max_horizontal(started_at, if_plausible(end)).alias("ended_at"),
        pl.when(both_replaced).then(start).otherwise(0).alias("sent_start"),
        pl.when(both_replaced).then(end).otherwise(0).alias("sent_end"),
    ]
