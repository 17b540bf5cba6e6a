"""Computes three reports about agents: budgets, quality by context use, and coverage."""

from dataclasses import asdict
from datetime import datetime

from fleetlens_analytics.baselines import budgets
from fleetlens_analytics.coverage.power import ASSUMPTIONS, scan_power
from fleetlens_analytics.coverage.report import coverage
from fleetlens_analytics.detectors.context.quality import BANDS, Band, falls_from, interval
from fleetlens_api.models.reports import (
    AgentCoverage,
    Budget,
    ClockSkew,
    ContextBand,
    ContextCurve,
    ContextQuality,
    ContextQualityQuery,
    Coverage,
    IdInName,
    UnrecognisedService,
    UnusedMapping,
)
from fleetlens_api.services.parameters import time_range
from fleetlens_core.clock import DAY, to_datetime
from fleetlens_core.queries.summaries.context_quality import QualityTotals, quality_by_context_share
from fleetlens_core.queries.summaries.coverage import Period
from fleetlens_core.settings import Settings
from fleetlens_core.store import Store

_MAX_CURVES = 200


def get_budget(store: Store, settings: Settings, agent: str, task_category: str | None) -> Budget:
    """If the category has too few runs, use the agent's runs from all categories instead."""
    limits = settings.queries.limits()
    runs = budgets.latest_runs(store, agent, task_category, limits)
    if task_category and len(runs) < budgets.FEWEST_RUNS:
        all_runs = budgets.latest_runs(store, agent, None, limits)
        if len(all_runs) > len(runs):
            runs, task_category = all_runs, None
    quantiles = {name: asdict(budgets.quantiles(runs, name)) for name in budgets.FIGURES}
    chances = {name: budgets.chance(runs, name) for name in budgets.CHANCES}
    return Budget.model_validate(
        {"agent": agent, "task_category": task_category, "runs": len(runs)}
        | quantiles
        | {name: chance and asdict(chance) for name, chance in chances.items()}
    )


def get_context_quality(store: Store, settings: Settings, query: ContextQualityQuery) -> ContextQuality:
    groups = quality_by_context_share(
        store,
        *_recent_range(store, query.since, query.until, default_length=7 * DAY),
        agent=query.agent or "",
        model=query.model or "",
        band_count=BANDS,
        limit=_MAX_CURVES + 1,
        limits=settings.queries.limits(),
    )
    return ContextQuality(
        curves=[_curve(each) for each in groups[:_MAX_CURVES]], truncated=len(groups) > _MAX_CURVES
    )


def _curve(totals: QualityTotals) -> ContextCurve:
    bands = [Band(*band) for band in sorted(totals.bands)]
    return ContextCurve(
        agent=totals.agent,
        model=totals.model,
        metric=totals.metric,
        runs=sum(band.runs for band in bands),
        falls_from=falls_from(bands),
        bands=[_band_model(band) for band in bands],
    )


def _band_model(band: Band) -> ContextBand:
    low, high = interval(band.total, band.runs)
    return ContextBand(
        share_from=band.index / BANDS,
        share_to=(band.index + 1) / BANDS,
        runs=band.runs,
        quality=band.total / band.runs,
        low=low,
        high=high,
    )


def get_coverage(
    store: Store, settings: Settings, since: datetime | None, until: datetime | None, agent: str | None = None
) -> Coverage:
    start, end = _recent_range(store, since, until, default_length=DAY)
    limits = settings.queries.limits()
    report = coverage(store, settings, start, end, agent=agent or "", limits=limits)
    power = scan_power(store, settings, Period(start, end), [each.agent for each in report.agents], limits)
    return Coverage(
        items=[
            AgentCoverage.model_validate(asdict(each) | {"power": list(map(asdict, power[each.agent]))})
            for each in report.agents
        ],
        power_assumptions=ASSUMPTIONS,
        ids_in_names=[IdInName.model_validate(each, from_attributes=True) for each in report.ids_in_names],
        clock_skews=[
            ClockSkew.model_validate(asdict(each) | {"last_seen": to_datetime(each.last_seen)})
            for each in report.clock_skews
        ],
        unused_ceilings=report.unused_ceilings,
        unused_mappings=[UnusedMapping(**asdict(each)) for each in report.unused_mappings],
        unrecognised_services=[UnrecognisedService(**asdict(each)) for each in report.unrecognised_services],
    )


def _recent_range(
    store: Store, since: datetime | None, until: datetime | None, *, default_length: int
) -> tuple[int, int]:
    """Without `since`, start `default_length` before `until` or before now, whichever is earlier."""
    start, end = time_range(since, until)
    if since is None:
        start = max(0, min(end, store.clock.now()) - default_length)
    return start, end
