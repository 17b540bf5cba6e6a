"""Works out a span's token counts, so that they mean the same for every provider."""

from collections import defaultdict
from collections.abc import Sequence

import polars as pl

from fleetlens_core.conventions import vocabulary
from fleetlens_core.conventions.convention import Fact
from fleetlens_core.conventions.usage import (
    MENTIONS_USAGE,
    USAGE_FACTS,
    Usage,
    usage_in_attribute,
    usage_in_response,
)
from fleetlens_core.model.step import StepKind

_MAX_TOKENS = 10**9  # far above any model's window, but below 2^31 - 1, which senders use for "no limit"
_TOKEN_COUNTS = tuple(fact for fact in Fact if fact.endswith("_tokens"))
# A provider's total goes with the provider's counts. Mixed with the span's own, it would mislead.
_ONLY_TOGETHER = (Fact.INPUT_TOKENS, Fact.OUTPUT_TOKENS, Fact.TOTAL_TOKENS)


def with_nested_usage(spans: pl.DataFrame, attributes: pl.DataFrame, keys: Sequence[str]) -> pl.DataFrame:
    """Fill in the facts that a model call has only inside its response, or in the attributes `keys`."""
    mentions_usage = spans[Fact.OUTPUT].str.contains(MENTIONS_USAGE)
    is_holder = attributes["key"].is_in(keys)
    if not (mentions_usage.any() or is_holder.any()):
        return spans
    declared = spans["declared_kind"].fill_null("")
    is_call = declared.str.ends_with(StepKind.LLM) | spans[Fact.MODEL].is_not_null()
    is_call &= ~declared.str.ends_with(StepKind.AGENT)
    responses = spans.select("row", Fact.OUTPUT, *_ONLY_TOGETHER[:2]).filter(is_call & mentions_usage)
    holders = attributes.filter(is_holder & is_call.gather(attributes["row"]))
    found: dict[int, Usage] = defaultdict(dict)
    for row, text, sent, received in responses.iter_rows():
        found[row] = usage_in_response(text, sent, received)
    for row, text in holders.select("row", "value").drop_nulls().iter_rows():
        found[row] |= usage_in_attribute(text)
    if not any(found.values()):
        return spans
    nested = pl.DataFrame(
        {f"nested {fact}": [usage.get(fact) for usage in found.values()] for fact in USAGE_FACTS},
        schema={f"nested {fact}": pl.String for fact in USAGE_FACTS},
    ).with_columns(row=pl.Series(list(found), dtype=pl.UInt32))
    # The span may have copied a count that leaves out the cache. Its total is then a mere sum.
    is_copy = (pl.col(Fact.INPUT_TOKENS) == pl.col(f"nested {Fact.UNCACHED_TOKENS}")).fill_null(False)
    return (
        spans.join(nested, on="row", how="left", maintain_order="left")
        .with_columns(_own_or_nested(fact).alias(fact) for fact in USAGE_FACTS)
        .with_columns(
            pl.when(~is_copy).then(fact).alias(fact) for fact in (Fact.INPUT_TOKENS, Fact.TOTAL_TOKENS)
        )
    )


def _own_or_nested(fact: Fact) -> pl.Expr:
    own, nested = pl.col(fact), pl.col(f"nested {fact}")
    if fact is Fact.SERVICE_TIER:
        return pl.coalesce(nested, own)  # the attribute may only say which tier was asked for
    if fact not in _ONLY_TOGETHER:
        return pl.coalesce(own, nested)
    has_no_counts = pl.all_horizontal(pl.col(*_ONLY_TOGETHER, Fact.UNCACHED_TOKENS).is_null())
    has_same_counts = pl.all_horizontal(
        pl.col(each) == pl.col(f"nested {each}") for each in _ONLY_TOGETHER[:2]
    )
    return pl.coalesce(own, pl.when(has_no_counts | has_same_counts).then(nested))


def token_stages() -> list[list[pl.Expr]]:
    """Make the input count include cached tokens, and the output count include reasoning, exactly once.

    Providers differ on whether they already do. The total tells which: any part of the total that is in
    neither count must be the cached tokens, the reasoning tokens, or both.
    """
    stated_input = pl.coalesce(Fact.INPUT_TOKENS, Fact.UNCACHED_TOKENS)
    output = pl.col(Fact.OUTPUT_TOKENS) + pl.col(Fact.UNCOUNTED_REASONING_TOKENS).fill_null(0)
    reasoning = pl.col(Fact.REASONING_TOKENS).fill_null(0)
    hosted = pl.col(Fact.HOSTED_TOOL_TOKENS).fill_null(0)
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
    surplus, place = pl.col("surplus"), pl.col("surplus_place")

    def surplus_in(count: str) -> pl.Expr:
        return pl.when(place == count).then(surplus).otherwise(0)

    return [
        [whole_number(count, _MAX_TOKENS) for count in _TOKEN_COUNTS],
        [
            pl.sum_horizontal(Fact.CACHE_READ_TOKENS, Fact.CACHE_WRITE_TOKENS).alias("cached"),
            (pl.col(Fact.TOTAL_TOKENS) - stated_input - hosted - output.fill_null(0)).alias("uncounted"),
        ],
        [pl.when(input_excludes_cache).then(cached).otherwise(0).alias("cached_to_add")],
        [(uncounted - cached_to_add).fill_null(0).clip(0).alias("surplus")],
        [_place_of(surplus).alias("surplus_place")],
        [
            (stated_input + hosted + cached_to_add + surplus_in("input")).alias(Fact.INPUT_TOKENS),
            output + surplus_in("output"),
            surplus_in("unknown").alias("unexplained_tokens"),
        ],
    ]


def _place_of(surplus: pl.Expr) -> pl.Expr:
    """Say whether the rest of the total belongs to the `input` or the `output`, or is `unknown`."""
    reasoning = pl.col(Fact.REASONING_TOKENS)
    names = pl.concat_str(Fact.MODEL, Fact.RESPONSE_MODEL, Fact.PROVIDER, separator=" ", ignore_nulls=True)
    # Few spans have a surplus, and only those are searched.
    names = pl.when(surplus > 0).then(names)
    request = pl.when(surplus > 0).then(pl.col(Fact.INPUT, Fact.TOOL_DEFINITIONS))
    has_hosted_tool = pl.any_horizontal(request.str.contains(vocabulary.HOSTED_TOOL_PATTERN))
    return (
        pl.when(surplus == reasoning)
        .then(pl.lit("output"))
        .when((reasoning > 0) | pl.col(Fact.OUTPUT_TOKENS).is_null())
        .then(pl.lit("unknown"))
        .when(names.str.contains(vocabulary.CACHE_ONLY_IN_TOTAL_PATTERN))
        .then(pl.lit("input"))
        .when(has_hosted_tool & pl.col(Fact.HOSTED_TOOL_TOKENS).is_null())
        .then(pl.lit("unknown"))
        .when(names.str.contains(vocabulary.THINKING_ONLY_IN_TOTAL_PATTERN))
        .then(pl.lit("output"))
        .otherwise(pl.lit("unknown"))
    )


def number(column: str, maximum: int) -> pl.Expr:
    """Parse a number from 0 to `maximum`. Anything else becomes null, including NaN, which sorts highest."""
    value = pl.col(column).str.strip_chars().cast(pl.Float64, strict=False)
    return pl.when(value.is_between(0, maximum)).then(value).alias(column)


def whole_number(column: str, maximum: int) -> pl.Expr:
    return number(column, maximum).round().cast(pl.Int64)
