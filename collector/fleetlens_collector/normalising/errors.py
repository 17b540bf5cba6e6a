"""Decides whether each span failed, and classifies its error."""

from functools import cache

import polars as pl

from fleetlens_core.conventions import overflow_errors
from fleetlens_core.conventions.convention import Fact
from fleetlens_core.conventions.vocabulary import (
    CONTROL_FLOW_PATTERN,
    ERROR_PATTERNS,
    MALFORMED_OUTPUT_PATTERN,
    USER_ABORT_PATTERN,
)
from fleetlens_core.model.span import STATUS_ERROR, STATUS_OK
from fleetlens_core.model.step import ErrorClass, StepKind

_READ_CHARS = 4000  # an error names its cause first; the rest is a stack trace or a quoted prompt
_READ_COLUMNS = [
    *("row", "kind", "coding_agent", "status_code", "status_message", "exception_type", "exception_message"),
    *(Fact.STATUS, Fact.SUCCEEDED, Fact.HTTP_STATUS, Fact.FINISH_REASON, Fact.OUTPUT_TOKENS),
    *(Fact.ERROR_TYPE, Fact.ERROR_MESSAGE),
]
_NO_ERROR = [
    *(pl.lit("").alias(name) for name in ("error", "error_type", "error_message")),
    pl.lit(None, pl.Boolean).alias("malformed"),
]


def with_errors(spans: pl.DataFrame) -> pl.DataFrame:
    """Add the columns `error` and `malformed`. Clear the error type and message of spans without an error.

    A tool that recorded an exception keeps them. It has not failed, but the exception may explain a bad run.
    """
    candidates = spans[_READ_COLUMNS].filter(_is_candidate())
    spans = spans.with_columns(_NO_ERROR)
    if not candidates.height:
        return spans
    errors = _classify(candidates)
    rows = errors.drop_in_place("row")
    return spans.with_columns(spans[each.name].scatter(rows, each) for each in errors.iter_columns())


@cache
def _is_candidate() -> pl.Expr:
    return _failed() | pl.col("exception_type").is_not_null() | _message().is_not_null()


@cache
def _failed() -> pl.Expr:
    status = pl.col("status_code")
    call_without_output = (pl.col("kind") == StepKind.LLM) & pl.col(Fact.OUTPUT_TOKENS).is_null()
    has_error_details = pl.col("exception_type").is_not_null() | (pl.col(Fact.HTTP_STATUS) >= 400)
    return (
        (status == STATUS_ERROR)
        | (pl.col(Fact.STATUS).str.to_lowercase() == "error")
        | (pl.col(Fact.SUCCEEDED).str.to_lowercase() == "false")
        | (
            (status != STATUS_OK)
            & (pl.col(Fact.ERROR_TYPE).is_not_null() | (call_without_output & has_error_details))
        )
        | (pl.col(Fact.FINISH_REASON) == "step_limit")
    ).fill_null(False)


def _message() -> pl.Expr:
    status = pl.when(pl.col("status_message") != "").then("status_message")
    return pl.coalesce("exception_message", status, Fact.ERROR_MESSAGE)


def _as_words(text: pl.Expr) -> pl.Expr:
    split = text.str.replace_many(overflow_errors.TRANSLATIONS).str.replace_all("([a-z])([A-Z])", "${1} ${2}")
    # Only ASCII is kept. Word boundaries in other text make the patterns a hundred times slower.
    split = split.str.replace_all(r"(?:[_` -]|[^\x00-\x7f])+", " ")
    return split.str.to_lowercase().str.replace_all(overflow_errors.BOILERPLATE, "")


def _is_class(error: ErrorClass) -> pl.Expr:
    if error is not ErrorClass.CONTEXT_LENGTH:
        return pl.col("text").str.contains("(?i)" + "|".join(ERROR_PATTERNS[error]))
    has = pl.col("words").str.contains
    is_call = pl.col("kind") == StepKind.LLM
    measured = has(overflow_errors.MEASURES_TOKENS) | (is_call & has(overflow_errors.MEASURES_LENGTH))
    too_long = has(overflow_errors.PROMPT_TOO_LONG) & has(overflow_errors.MEASURES_SIZE)
    too_long |= has(overflow_errors.INPUT_TOO_LONG) & measured
    about_reply = has(overflow_errors.OUTPUT_LIMIT) & ~has(overflow_errors.NAMES_PROMPT)
    return ~about_reply & (
        has(overflow_errors.WINDOW_EXCEEDED) | (too_long & ~has(overflow_errors.OTHER_LIMIT))
    )


def _classify(candidates: pl.DataFrame) -> pl.DataFrame:
    text, words, columns = _classifiers()
    classified = candidates.with_columns(text).with_columns(words).select(columns)
    return classified.filter((pl.col("error") != "") | pl.col("tool_raised")).drop("tool_raised")


@cache
def _classifiers() -> tuple[pl.Expr, pl.Expr, list[pl.Expr]]:
    """Return the column `text`, the column `words` that is made from it, and the results."""
    text, http = pl.col("text"), pl.col(Fact.HTTP_STATUS)
    sources = ("exception_type", Fact.ERROR_TYPE, "exception_message", "status_message", Fact.ERROR_MESSAGE)
    parts = [*(pl.col(source).str.head(_READ_CHARS) for source in sources), http.cast(pl.String)]
    user_interrupted = pl.col("coding_agent").is_not_null() & text.str.contains(USER_ABORT_PATTERN)
    error = pl.coalesce(
        pl.when(text.str.contains(CONTROL_FLOW_PATTERN) | user_interrupted).then(
            pl.lit(ErrorClass.CONTROL_FLOW.value)
        ),
        pl.when(~_failed()).then(pl.lit(ErrorClass.NONE.value)),
        pl.when(pl.col(Fact.FINISH_REASON) == "step_limit").then(pl.lit(ErrorClass.STEP_LIMIT.value)),
        *(pl.when(_is_class(each)).then(pl.lit(each.value)) for each in ERROR_PATTERNS),
        pl.lit(ErrorClass.OTHER.value),
    )
    columns = [
        pl.col("row"),
        ((pl.col("kind") == StepKind.TOOL) & pl.col("exception_type").is_not_null()).alias("tool_raised"),
        error.alias("error"),
        pl.coalesce("exception_type", Fact.ERROR_TYPE, pl.lit("")).alias("error_type"),
        _message().fill_null("").alias("error_message"),
        pl.when(text.str.contains(MALFORMED_OUTPUT_PATTERN)).then(True).alias("malformed"),
    ]
    joined = pl.concat_str(parts, separator="\n", ignore_nulls=True)
    return joined.alias("text"), _as_words(text).alias("words"), columns
