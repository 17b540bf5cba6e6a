"""Computes a step's kind, token counts, times and names from the attribute values picked for its span."""

from functools import cache

import polars as pl

from fleetlens_core.clock import DAY, EARLIEST_PLAUSIBLE
from fleetlens_core.conventions import vocabulary
from fleetlens_core.conventions.convention import Fact
from fleetlens_core.conventions.registry import CONVENTIONS
from fleetlens_core.model.step import RETRIEVAL, StepKind

MAX_NAME_CHARS = 256
MAX_MESSAGE_CHARS = 2000

_TRUNCATION_MARKER = "...[cut]"
_PARENT_IS_REMOTE = 0x200  # a bit in a span's flags
_MAX_TOKENS = 10**9  # far above any model's window, but below 2^31 - 1, which senders use for "no limit"
_MAX_COST = 10**6  # US dollars
_TOKEN_COUNTS = (
    Fact.INPUT_TOKENS,
    Fact.UNCACHED_TOKENS,
    Fact.OUTPUT_TOKENS,
    Fact.REASONING_TOKENS,
    Fact.TOTAL_TOKENS,
    Fact.CACHE_READ_TOKENS,
    Fact.CACHE_WRITE_TOKENS,
    Fact.HOUR_CACHE_WRITE_TOKENS,
    Fact.MAX_OUTPUT_TOKENS,
)


def with_step_columns(spans: pl.DataFrame) -> pl.DataFrame:
    """Convert the text columns that the normaliser picked into the typed columns of a step."""
    plan = spans.lazy()
    for stage in _stages():
        plan = plan.with_columns(stage)
    return plan.collect()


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
    tool_in_span_name = pl.col("name").str.replace_all(vocabulary.TOOL_SPAN_DECORATION, "")
    is_answer = tool.is_in(vocabulary.ANSWER_TOOLS)
    return [
        *_token_stages(),
        [
            _whole_number(Fact.HTTP_STATUS, 999),
            _whole_number(Fact.MAX_STEPS, 10**9),
            _number(Fact.STATED_COST, _MAX_COST),
            pl.col(Fact.SERVICE_TIER).str.to_lowercase(),
            pl.col(quoted).str.strip_chars('"'),
            *_times(),
            pl.coalesce(_custom_model_call(), declared_kind, _inferred_kind()).alias("kind"),
            convention_name.alias("dialect"),
            _finish_reason(pl.coalesce(Fact.FINISH_REASON, "choice_finish_reason")),
            pl.col(Fact.COMPACTED).str.to_lowercase() == "true",
            ((pl.col("flags") & _PARENT_IS_REMOTE) != 0).alias("parent_remote"),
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


def _token_stages() -> list[list[pl.Expr]]:
    """Make the input count include cached tokens, and the output count include reasoning, exactly once.

    Providers differ on whether they already do. The total tells which: any part of the total that is in
    neither count must be the cached tokens, the reasoning tokens, or both.
    """
    stated_input = pl.coalesce(Fact.INPUT_TOKENS, Fact.UNCACHED_TOKENS)
    output = pl.col(Fact.OUTPUT_TOKENS)
    reasoning = pl.col(Fact.REASONING_TOKENS).fill_null(0)
    cached, uncounted, cached_to_add = pl.col("cached"), pl.col("uncounted"), pl.col("cached_to_add")
    input_excludes_cache = (
        pl.when(cached > stated_input)
        .then(True)
        .when((uncounted == cached) | (uncounted == cached + reasoning))
        .then(True)
        .when((uncounted == 0) | (uncounted == reasoning))
        .then(False)
        .otherwise(pl.col(Fact.INPUT_TOKENS).is_null())
    )
    return [
        [_whole_number(count, _MAX_TOKENS) for count in _TOKEN_COUNTS],
        [
            pl.sum_horizontal(Fact.CACHE_READ_TOKENS, Fact.CACHE_WRITE_TOKENS).alias("cached"),
            (pl.col(Fact.TOTAL_TOKENS) - stated_input - output.fill_null(0)).alias("uncounted"),
        ],
        [pl.when(input_excludes_cache).then(cached).otherwise(0).alias("cached_to_add")],
        [
            (stated_input + cached_to_add).alias(Fact.INPUT_TOKENS),
            output + pl.when(uncounted - cached_to_add == reasoning).then(reasoning).otherwise(0),
        ],
    ]


def _number(column: str, maximum: int) -> pl.Expr:
    """Parse a number from 0 to `maximum`. Anything else becomes null, including NaN, which sorts highest."""
    number = pl.col(column).str.strip_chars().cast(pl.Float64, strict=False)
    return pl.when(number.is_between(0, maximum)).then(number).alias(column)


def _whole_number(column: str, maximum: int) -> pl.Expr:
    return _number(column, maximum).round().cast(pl.Int64)


def _finish_reason(sent: pl.Expr) -> pl.Expr:
    """Return the standard spelling. The value may be a list, or an enum member like `FinishReason.STOP`."""
    word = sent.str.extract(r"(?:\w+\.)?([\w-]+)").str.to_lowercase().str.replace_all("-", "_", literal=True)
    return word.replace(vocabulary.STANDARD_FINISH_REASONS)


def _custom_model_call() -> pl.Expr:
    """Recognise a model call under an unknown operation name, by its response id and output tokens."""
    unknown = [f"{each.name} {StepKind.CHAIN}" for each in CONVENTIONS if each.has_custom_operations]
    replied = pl.col(Fact.RESPONSE_ID).is_not_null() & (pl.col(Fact.OUTPUT_TOKENS) > 0)
    return pl.when(pl.col("declared_kind").is_in(unknown) & replied).then(pl.lit(StepKind.LLM.value))


def _inferred_kind() -> pl.Expr:
    """Infer the kind of a span that declares none, from its name and from which facts it has."""
    has_model = pl.col(Fact.MODEL).is_not_null() | pl.col(Fact.RESPONSE_MODEL).is_not_null()
    has_usage = pl.col(Fact.INPUT_TOKENS).is_not_null() | pl.col(Fact.OUTPUT_TOKENS).is_not_null()
    name = pl.col("name")
    rules = [
        (StepKind.CHAIN, pl.col(Fact.MODEL).str.contains("embed|rerank")),
        (StepKind.AGENT, name.str.starts_with(vocabulary.AGENT_SPAN_PREFIX)),
        (StepKind.TOOL, name.str.starts_with(vocabulary.TOOL_SPAN_PREFIX)),
        (StepKind.LLM, has_model | has_usage),
        (StepKind.TOOL, pl.col(Fact.TOOL).is_not_null()),
        (StepKind.AGENT, pl.col(Fact.AGENT).is_not_null() & name.str.contains("(?i)agent")),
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
