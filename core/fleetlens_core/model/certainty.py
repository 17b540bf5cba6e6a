"""How sure a run's figures are, and why."""

from collections.abc import Iterable
from enum import StrEnum, auto
from typing import NamedTuple


class Bound(StrEnum):
    """How a figure that is not exact relates to the true one."""

    AT_LEAST = auto()
    AT_MOST = auto()
    ESTIMATE = auto()
    """The true figure may be higher or lower."""
    UNKNOWN = auto()
    """The figure is null."""


class Doubt(StrEnum):
    """A reason why some of a run's figures are not exact. `EFFECTS` describes each."""

    MISSING_SPANS = auto()
    MISSING_INPUT_TOKENS = auto()
    MISSING_OUTPUT_TOKENS = auto()
    UNEXPLAINED_TOKENS = auto()
    CALLS_NOT_COSTED = auto()
    NO_PRICE = auto()
    NO_CACHE_COUNTS = auto()
    CHEAPER_TIER = auto()
    DEARER_TIER = auto()
    OTHER_TIER = auto()
    NO_HOUR_CACHE_PRICE = auto()
    LONG_PROMPT_PRICE = auto()
    CALLS_NOT_SHOWN = auto()
    SOME_CALLS_NOT_SHOWN = auto()
    PROMPTS_NOT_SHOWN = auto()
    SOME_PROMPTS_NOT_SHOWN = auto()


class Effect(NamedTuple):
    bound: Bound
    figures: tuple[str, ...]
    """Fields of a run."""
    reason: str


_INPUT = ("input_tokens", "cache_read_tokens", "cache_write_tokens")
_COST, _CALLS, _PEAK = ("cost_usd",), ("llm_calls",), ("peak_context_tokens",)
_STANDARD_PRICE = "whose price is not known. The standard price is used."

EFFECTS = {
    Doubt.MISSING_SPANS: Effect(
        Bound.AT_LEAST,
        (*_CALLS, "tool_calls", *_INPUT, "output_tokens", *_PEAK, *_COST),
        "Some of the run's spans have not arrived.",
    ),
    Doubt.MISSING_INPUT_TOKENS: Effect(
        Bound.AT_LEAST, (*_INPUT, *_PEAK), "Some model calls have no input token count."
    ),
    Doubt.MISSING_OUTPUT_TOKENS: Effect(
        Bound.AT_LEAST, ("output_tokens",), "Some model calls have no output token count."
    ),
    Doubt.UNEXPLAINED_TOKENS: Effect(
        Bound.AT_LEAST,
        ("input_tokens", "output_tokens", *_COST),
        "A call's total has more tokens than its input and output, and the span does not say what they are.",
    ),
    Doubt.CALLS_NOT_COSTED: Effect(
        Bound.AT_LEAST, _COST, "Model calls that lack a token count are left out of the cost."
    ),
    Doubt.NO_PRICE: Effect(Bound.UNKNOWN, _COST, "A model's price is not known."),
    Doubt.NO_CACHE_COUNTS: Effect(
        Bound.AT_MOST, _COST, "The spans do not say how much input was cached, so all of it is at full price."
    ),
    Doubt.CHEAPER_TIER: Effect(Bound.AT_MOST, _COST, f"Calls used a flex or batch tier {_STANDARD_PRICE}"),
    Doubt.DEARER_TIER: Effect(Bound.AT_LEAST, _COST, f"Calls used a priority tier {_STANDARD_PRICE}"),
    Doubt.OTHER_TIER: Effect(Bound.ESTIMATE, _COST, f"Calls used a service tier {_STANDARD_PRICE}"),
    Doubt.NO_HOUR_CACHE_PRICE: Effect(
        Bound.AT_LEAST, _COST, "One-hour cache writes have no price, so they are priced as shorter ones."
    ),
    Doubt.LONG_PROMPT_PRICE: Effect(
        Bound.AT_LEAST, _COST, "Long prompts cost more on this model, and a total does not show their size."
    ),
    Doubt.CALLS_NOT_SHOWN: Effect(
        Bound.UNKNOWN, _CALLS, "The spans cover a whole agent or tool loop, and do not show its model calls."
    ),
    Doubt.SOME_CALLS_NOT_SHOWN: Effect(
        Bound.AT_LEAST, _CALLS, "One span covers a whole agent or tool loop, and does not show its calls."
    ),
    Doubt.PROMPTS_NOT_SHOWN: Effect(
        Bound.UNKNOWN, _PEAK, "The token counts are totals over several calls, and show no prompt's size."
    ),
    Doubt.SOME_PROMPTS_NOT_SHOWN: Effect(
        Bound.AT_LEAST, _PEAK, "Some token counts are totals over several calls, and show no prompt's size."
    ),
}

SUM_REASONS = {
    Bound.AT_LEAST: "Some runs lack spans, token counts or prices.",
    Bound.AT_MOST: "Some runs are priced without a discount that they may have had, as for cached input.",
    Bound.ESTIMATE: "Some runs lack spans, counts or prices, and some are priced with no discount.",
}
"""Why a sum or a mean over several runs is not exact."""

_PREFIXES = {Bound.AT_LEAST: "at least ", Bound.AT_MOST: "at most ", Bound.ESTIMATE: "about "}


def bound_of_sum(may_be_low: bool, may_be_high: bool) -> Bound | None:
    """Return the bound of a sum in which some parts may be too low, and some too high."""
    if may_be_high:
        return Bound.ESTIMATE if may_be_low else Bound.AT_MOST
    return Bound.AT_LEAST if may_be_low else None


def reasons(doubts: Iterable[str], figure: str, *, is_null: bool = False) -> str:
    """Return the sentences that say why a figure is not exact, or else why it is null."""
    effects = (EFFECTS[Doubt(doubt)] for doubt in doubts)
    return " ".join(
        effect.reason
        for effect in effects
        if figure in effect.figures and (effect.bound is Bound.UNKNOWN or not is_null)
    )


def qualified(text: str, bound: str | None) -> str:
    """Put the bound before a formatted figure, as in `at least $3.20`."""
    return f"{_PREFIXES.get(Bound(bound), '')}{text}" if bound else text
