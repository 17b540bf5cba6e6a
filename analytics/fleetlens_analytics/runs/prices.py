"""Prices model calls and tool time, from the settings or the bundled price list. Nothing is downloaded."""

from contextlib import suppress
from decimal import Decimal
from functools import lru_cache
from typing import NamedTuple

from genai_prices.data_snapshot import get_snapshot
from genai_prices.types import ModelInfo, TieredPrices

from fleetlens_analytics.runs.gaps import Gap
from fleetlens_analytics.runs.view import RunView
from fleetlens_core.clock import HOUR, to_datetime
from fleetlens_core.model.step import Step, StepKind
from fleetlens_core.settings import Settings

_PRICE_PERIOD = HOUR // 2  # prices depend on the date and time of day, and change only on the half hour


class _Rates(NamedTuple):
    """US dollars per million tokens."""

    input: float | None = None
    output: float | None = None
    cache_read: float | None = None
    cache_write: float | None = None


def cost(call: Step, settings: Settings) -> float | None:
    """Return the cost in US dollars, or None if the token counts or the prices are not known."""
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


def add_environment_cost(view: RunView, settings: Settings) -> None:
    """Add the cost of the run's tool time, at the configured hourly rates, to its measures."""
    run, rates = view.run, settings.checks.tool_rates
    if not rates or run.tool_calls is None:
        return
    rated = [(tool, rate) for tool in view.tools if (rate := rates.get(tool.tool, rates.get("*", 0)))]
    # A tool call that only the messages show has no duration. A partial sum would be mistaken for the total.
    if any(view.steps[tool.span_id].kind is not StepKind.TOOL for tool, _ in rated):
        run.gaps = sorted([*run.gaps, Gap.NO_TOOL_SPANS.value])
        return
    usd = sum(rate * (tool.ended_at - tool.started_at) / HOUR for tool, rate in rated)
    run.measures["environment_cost_usd"] = float(usd)


def _either(first: float | None, second: float | None) -> float | None:
    return second if first is None else first


def _listed_rates(call: Step) -> _Rates:
    """Return the rates of the highest tier that the prompt reaches. They apply to the whole call."""
    tiers = _tiers(call.response_model, call.model, call.provider, call.started_at // _PRICE_PERIOD)
    for start, rates in tiers:
        if (call.input_tokens or 0) > start:
            return rates
    return _Rates()


@lru_cache(maxsize=4096)
def _tiers(response_model: str, model: str, provider: str, period: int) -> list[tuple[int, _Rates]]:
    listed = _listed(response_model, provider) or _listed(model, provider)
    if listed is None:
        return []
    price = listed.get_prices(to_datetime(period * _PRICE_PERIOD))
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
    """Find a model in the price list. Spans often give a framework as the provider, or prefix the model."""
    if not model:
        return None
    prefix, _, bare = model.rpartition("/")
    attempts = [(model, provider), (bare, prefix), (bare, provider), (bare, ""), (bare, "aws")]
    for name, provider_id in attempts:
        with suppress(LookupError):
            return get_snapshot().find_provider_model(name, None, provider_id or None, None)[1]
    return None
