"""Prices one model call, from the settings, the span itself or the bundled list. Nothing is downloaded."""

from contextlib import suppress
from datetime import UTC, datetime, time
from decimal import Decimal
from functools import lru_cache
from typing import NamedTuple

from genai_prices.data_snapshot import get_snapshot
from genai_prices.types import ModelInfo, ModelPrice, Provider, StartDateConstraint, TieredPrices

from fleetlens_core.clock import HOUR, to_datetime
from fleetlens_core.model.certainty import Doubt
from fleetlens_core.model.step import Step
from fleetlens_core.settings import Settings
from fleetlens_core.settings.analytics import ModelSettings

_PRICE_PERIOD = HOUR // 2  # prices depend on the date and time of day, and change only on the half hour
_SMALLEST_CACHED_PROMPT = 1024  # tokens. OpenAI caches no shorter prompt, and others are much the same.
_CLAUDE_HOUR_WRITE = 2  # times the input price. The list lacks it for some of Anthropic's resellers.
_STANDARD_TIERS = ("", "default", "standard", "standard_only", "auto", "on_demand", "unspecified")
_TIER_DOUBTS = {
    **dict.fromkeys(("flex", "batch"), Doubt.CHEAPER_TIER),
    **dict.fromkeys(("priority", "fast", "ultrafast"), Doubt.DEARER_TIER),
}
_DEEPEST_DISCOUNT = 0.5  # of the flex and batch tiers that OpenAI, Anthropic and Google publish
_NOT_CONFIGURED = ModelSettings()


class Price(NamedTuple):
    usd: float
    doubts: tuple[Doubt, ...] = ()
    cache_saving: float = 0
    """How much less the call cost if its prompt, which has no cache counts, was all read from the cache."""
    is_firm: bool = False
    """True if the span states the cost or the user set the price, so that no total overrides it."""

    @property
    def least_usd(self) -> float:
        """What the call cost if every doubt is settled in the user's favour."""
        may_be_discounted = Doubt.CHEAPER_TIER in self.doubts or Doubt.OTHER_TIER in self.doubts
        return (self.usd - self.cache_saving) * (_DEEPEST_DISCOUNT if may_be_discounted else 1)

    def with_nothing_cached(self) -> "Price":
        doubts = tuple(doubt for doubt in self.doubts if doubt is not Doubt.NO_CACHE_COUNTS)
        return self._replace(doubts=doubts, cache_saving=0)


class _Rates(NamedTuple):
    """US dollars per million tokens."""

    input: float | None = None
    output: float | None = None
    cache_read: float | None = None
    cache_write: float | None = None
    hour_cache_write: float | None = None


def stated_cost(step: Step) -> float:
    """Return the cost that the span states, or 0. Tools state 0 for a model whose price they do not know."""
    return max(step.stated_cost or 0, 0)


def cost(call: Step, settings: Settings) -> float | None:
    """Return the cost in US dollars, or None if the token counts or the prices are not known."""
    found = price(call, settings)
    return found.usd if found else None


def price(step: Step, settings: Settings, *, is_total: bool = False) -> Price | None:
    """Price a call, or with `is_total` a span that sums several calls.

    The user's own prices win over a stated cost, which is usually worked out from list prices. A total is
    the exception, because its counts may cover several models, or leave out the cache.
    """
    models = settings.models
    own = (models and (models.get(step.model) or models.get(step.response_model))) or _NOT_CONFIGURED
    counted = step.input_tokens is not None and step.output_tokens is not None
    configured = counted and own.input_price is not None and own.output_price is not None
    if (stated := stated_cost(step)) and (is_total or not configured):
        return Price(stated, is_firm=True)
    if not counted:
        return None
    rates, factor, doubts = _rates(step, own, is_total)
    if rates.input is None or rates.output is None:
        return None
    tokens, read, written = step.input_tokens or 0, step.cache_read_tokens or 0, step.cache_write_tokens or 0
    for_hour = step.hour_cache_write_tokens or 0
    written = max(written, for_hour)
    read_rate = rates.input if rates.cache_read is None else rates.cache_read
    write_rate = rates.input if rates.cache_write is None else rates.cache_write
    usd = (
        max(0, tokens - read - written) * rates.input
        + read * read_rate
        + (written - for_hour) * write_rate
        + for_hour * (write_rate if rates.hour_cache_write is None else rates.hour_cache_write)
        + (step.output_tokens or 0) * rates.output
    )
    if for_hour and rates.hour_cache_write is None and write_rate:
        doubts.append(Doubt.NO_HOUR_CACHE_PRICE)
    saving = 0.0
    if not shows_cache(step) and tokens >= _SMALLEST_CACHED_PROMPT and read_rate < rates.input:
        doubts.append(Doubt.NO_CACHE_COUNTS)
        saving = tokens * (rates.input - read_rate)
    return Price(usd * factor / 1e6, tuple(doubts) if usd else (), saving * factor / 1e6, configured)


def shows_cache(step: Step) -> bool:
    return step.cache_read_tokens is not None or step.cache_write_tokens is not None


def _rates(step: Step, own: ModelSettings, is_total: bool) -> tuple[_Rates, float, list[Doubt]]:
    """Return the rates, the factor by which the service tier changes them, and what is in doubt."""
    doubts = []
    tier = "" if step.service_tier in _STANDARD_TIERS else step.service_tier
    key = step.response_model, step.model, step.provider, step.started_at // _PRICE_PERIOD
    # The list's price for a tier says nothing about a price that the user has negotiated.
    uses_list = own.input_price is None and own.output_price is None and tier not in own.tier_factors
    bands = _bands(*key, tier) if tier and uses_list else []
    if tier and not bands and tier not in own.tier_factors:
        doubts.append(_TIER_DOUBTS.get(tier, Doubt.OTHER_TIER))
    bands = bands or _bands(*key, "") or [(-1, _Rates())]
    rates = next(rates for start, rates in bands if (step.input_tokens or 0) > start)
    if is_total and rates is not bands[-1][1]:
        rates = bands[-1][1]
        doubts += [Doubt.LONG_PROMPT_PRICE] if own.input_price is None else []
    if own is not _NOT_CONFIGURED:
        if own.input_price is not None:
            rates = _Rates(own.input_price, rates.output)
        given = own.output_price, own.cache_read_price, own.cache_write_price, own.hour_cache_write_price
        rates = _Rates(rates.input, *(b if a is None else a for a, b in zip(given, rates[1:], strict=True)))
    if step.hour_cache_write_tokens and rates.hour_cache_write is None and rates.input is not None:
        is_claude = "claude" in (step.response_model + step.model).lower()
        rates = rates._replace(hour_cache_write=_CLAUDE_HOUR_WRITE * rates.input if is_claude else None)
    return rates, own.tier_factors.get(tier, 1), doubts


@lru_cache(maxsize=4096)
def _bands(
    response_model: str, model: str, provider: str, period: int, tier: str
) -> list[tuple[int, _Rates]]:
    """Return the listed rates for prompts over each size, largest first. They apply to the whole call."""
    listed = _listed(response_model, provider) or _listed(model, provider)
    if listed is None:
        return []
    at = to_datetime(period * _PRICE_PERIOD)
    found = _tier_price(*listed, at, tier) if tier else listed[1].get_prices(at)
    if found is None:
        return []
    prices = (
        found.input_mtok,
        found.output_mtok,
        found.cache_read_mtok,
        found.cache_write_mtok,
        found.cache_write_1h_mtok,
    )
    starts = {band.start for each in prices if isinstance(each, TieredPrices) for band in each.tiers}
    return [
        (start, _Rates(*(_rate(each, start) for each in prices)))
        for start in sorted({-1, *starts}, reverse=True)
    ]


def _tier_price(provider: Provider, model: ModelInfo, at: datetime, tier: str) -> ModelPrice | None:
    """Return the listed price of a service tier, if there is one.

    The list dates such a price from the day on which it was checked. An earlier call gets it too, if the
    standard price was the same then.
    """
    if not any(model is each for each in provider.models):
        return None  # a reseller's listing that falls back on the maker's standard prices
    context = {"processing": tier, "service_tier": tier, "speed": tier}
    starts = (
        datetime.combine(variant.constraint.start_date, time(), UTC)
        for variant in model.price_variants or ()
        if isinstance(variant.constraint, StartDateConstraint)
    )
    standard = model.get_prices(at)
    for moment in (at, *sorted(start for start in starts if start > at)):
        if model.get_prices(moment) == standard != (found := model.get_prices(moment, context)):
            return found
    return None


def _rate(price: Decimal | TieredPrices | None, start: int) -> float | None:
    if isinstance(price, TieredPrices):
        price = next((tier.price for tier in reversed(price.tiers) if tier.start <= start), price.base)
    return None if price is None else float(price)


@lru_cache(maxsize=4096)
def _listed(model: str, provider: str) -> tuple[Provider, ModelInfo] | None:
    """Find a model in the price list. Spans often give a framework as the provider, or prefix the model."""
    if not model:
        return None
    prefix, _, bare = model.rpartition("/")
    attempts = [(model, provider), (bare, prefix), (bare, provider), (bare, ""), (bare, "aws")]
    for name, provider_id in attempts:
        with suppress(LookupError):
            return get_snapshot().find_provider_model(name, None, provider_id or None, None)
    return None
