"""What a call cost, at the bundled list's prices or those in the settings. Nothing is fetched."""

from contextlib import suppress
from decimal import Decimal
from functools import lru_cache
from typing import NamedTuple

from genai_prices.data_snapshot import get_snapshot
from genai_prices.types import ModelInfo, TieredPrices

from fleetlens_core.clock import HOUR, to_datetime
from fleetlens_core.model.step import Step
from fleetlens_core.settings import Settings

_PRICED_FOR = HOUR // 2  # prices change by date, and some by the time of day, on the half hour


class _Rates(NamedTuple):
    """US dollars per million tokens."""

    input: float | None = None
    output: float | None = None
    cache_read: float | None = None
    cache_write: float | None = None


def cost(call: Step, settings: Settings) -> float | None:
    if call.input_tokens is None or call.output_tokens is None:
        return None
    rates = _listed_rates(call)
    models = settings.models
    if models and (own := models.get(call.model) or models.get(call.response_model)):
        if own.input_price is not None:
            rates = _Rates(own.input_price, rates.output)
        rates = _Rates(
            rates.input,
            _either(own.output_price, rates.output),
            _either(own.cache_read_price, rates.cache_read),
            _either(own.cache_write_price, rates.cache_write),
        )
    if rates.input is None or rates.output is None:
        return None
    read, written = call.cache_read_tokens or 0, call.cache_write_tokens or 0
    return (
        max(0, call.input_tokens - read - written) * rates.input
        + read * (rates.input if rates.cache_read is None else rates.cache_read)
        + written * (rates.input if rates.cache_write is None else rates.cache_write)
        + call.output_tokens * rates.output
    ) / 1e6


def _either(first: float | None, second: float | None) -> float | None:
    return second if first is None else first


def _listed_rates(call: Step) -> _Rates:
    """Above a tier's start, its rate applies to the whole call."""
    tiers = _tiers(call.response_model, call.model, call.provider, call.started_at // _PRICED_FOR)
    for start, rates in tiers:
        if (call.input_tokens or 0) > start:
            return rates
    return _Rates()


@lru_cache(maxsize=4096)
def _tiers(response_model: str, model: str, provider: str, period: int) -> list[tuple[int, _Rates]]:
    listed = _listed(response_model, provider) or _listed(model, provider)
    if listed is None:
        return []
    price = listed.get_prices(to_datetime(period * _PRICED_FOR))
    prices = price.input_mtok, price.output_mtok, price.cache_read_mtok, price.cache_write_mtok
    starts = {tier.start for each in prices if isinstance(each, TieredPrices) for tier in each.tiers}
    return [
        (start, _Rates(*(_rate(each, start) for each in prices)))
        for start in sorted({-1, *starts}, reverse=True)
    ]


def _rate(price: Decimal | TieredPrices | None, start: int) -> float | None:
    if isinstance(price, TieredPrices):
        price = next((tier.price for tier in reversed(price.tiers) if tier.start <= start), price.base)
    return None if price is None else float(price)


@lru_cache(maxsize=4096)
def _listed(model: str, provider: str) -> ModelInfo | None:
    """Spans often name a framework as the provider, or put the provider in front of the model."""
    if not model:
        return None
    prefix, _, bare = model.rpartition("/")
    attempts = [(model, provider), (bare, prefix), (bare, provider), (bare, ""), (bare, "aws")]
    for name, provider_id in attempts:
        with suppress(LookupError):
            return get_snapshot().find_provider_model(name, None, provider_id or None, None)[1]
    return None
