"""Token counts, with the cache and the reasoning counted exactly once."""

import polars as pl

from fleetlens_core.conventions.convention import Fact

_MOST_TOKENS = 10**9  # a hundred times any model's window, and below the sentinel 2^31 - 1

_COUNTS = (
    Fact.INPUT_TOKENS,
    Fact.UNCACHED_TOKENS,
    Fact.OUTPUT_TOKENS,
    Fact.REASONING_TOKENS,
    Fact.TOTAL_TOKENS,
    Fact.CACHE_READ_TOKENS,
    Fact.CACHE_WRITE_TOKENS,
    Fact.MAX_OUTPUT_TOKENS,
)


def whole_number(column: str, most: int) -> pl.Expr:
    """Null unless the text is a number from 0 to `most`. NaN sorts above every number."""
    number = pl.col(column).str.strip_chars().cast(pl.Float64, strict=False)
    return pl.when(number.is_between(0, most)).then(number).round().cast(pl.Int64).alias(column)


def usage_stages() -> list[list[pl.Expr]]:
    """Each list of columns is added after the one before."""
    given = pl.coalesce(Fact.INPUT_TOKENS, Fact.UNCACHED_TOKENS)
    output = pl.col(Fact.OUTPUT_TOKENS)
    reasoning = pl.col(Fact.REASONING_TOKENS).fill_null(0)
    cached, spare = pl.col("cached"), pl.col("spare")
    cache_is_apart = (
        pl.when(cached > given)
        .then(True)
        .when((spare == cached) | (spare == cached + reasoning))
        .then(True)
        .when((spare == 0) | (spare == reasoning))
        .then(False)
        .otherwise(pl.col(Fact.INPUT_TOKENS).is_null())
    )
    added = pl.col("added")
    return [
        [whole_number(count, _MOST_TOKENS) for count in _COUNTS],
        [
            pl.sum_horizontal(Fact.CACHE_READ_TOKENS, Fact.CACHE_WRITE_TOKENS).alias("cached"),
            (pl.col(Fact.TOTAL_TOKENS) - given - output.fill_null(0)).alias("spare"),
        ],
        [pl.when(cache_is_apart).then(cached).otherwise(0).alias("added")],
        [
            (given + added).alias(Fact.INPUT_TOKENS),
            output + pl.when(spare - added == reasoning).then(reasoning).otherwise(0),
        ],
    ]
