"""Formats a finding's evidence as rows with labels.

The format of a value depends only on its key and its type, so a new detector needs no change here.
"""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from fleetlens_analytics.cohorts.score_units import ScoreUnit
from fleetlens_api.models.findings import Finding
from fleetlens_api.pages import formats

_MAX_ITEMS = 12
# These keys are shown as charts, as diffs or in the waterfall instead.
_SHOWN_ELSEWHERE = ("series", "round_span_ids", "recent_prompts", "filled_by", "prompt_change")
_METRIC_VALUES = ("observed", "expected")
_LABELS = {"effect": "Worse by", "effect_interval": "Worse by (95% interval)"}
_TRACE_ID = re.compile(r"[0-9a-f]{32}")
_SPAN_ID = re.compile(r"[0-9a-f]{16}")

_UnitOf = Callable[[str], ScoreUnit | None]


@dataclass(frozen=True)
class Item:
    text: str
    url: str = ""


@dataclass(frozen=True)
class EvidenceRow:
    label: str
    items: list[Item]


def evidence_rows(finding: Finding, unit_of: _UnitOf) -> list[EvidenceRow]:
    rows = []
    for name, value in finding.evidence.items():
        if name in _SHOWN_ELSEWHERE or value is None or value in ("", [], {}):
            continue
        values = value if isinstance(value, list) else [value]
        items = [
            Item(_text(name, each, finding.metric or "", unit_of), _url(name, each, finding))
            for each in values[:_MAX_ITEMS]
        ]
        if name.endswith("_interval"):
            items = [Item(" to ".join(item.text for item in items))]
        if len(values) > _MAX_ITEMS:
            items.append(Item(f"and {len(values) - _MAX_ITEMS:,} more"))
        label = _LABELS.get(name) or formats.words(name.removesuffix("_usd").removesuffix("_seconds"))
        rows.append(EvidenceRow(label, items))
    return rows


def _url(name: str, value: Any, finding: Finding) -> str:
    """Return a link to the run or span that the value identifies, or an empty string."""
    if isinstance(value, Mapping):
        return next(filter(None, (_url(key, each, finding) for key, each in value.items())), "")
    if isinstance(value, str) and "trace" in name and _TRACE_ID.fullmatch(value):
        return f"/runs/{value}"
    if isinstance(value, str) and "span" in name and finding.trace_id and _SPAN_ID.fullmatch(value):
        return f"/runs/{finding.trace_id}?span={value}"
    return ""


def _text(name: str, value: Any, metric: str, unit_of: _UnitOf) -> str:
    match value:
        case bool():
            return "yes" if value else "no"
        case int() | float():
            return _number(name, value, metric, unit_of(metric))
        case {"metric": str(moved), "observed": observed, "expected": expected} if name == "also_moved":
            levels = (formats.metric_value(each, moved, unit_of(moved)) for each in (observed, expected))
            return f"{formats.metric_label(moved)}: {', against '.join(levels)} expected"
        case dict():
            inner_metric = str(value.get("metric", metric))
            shown = ((key, each) for key, each in value.items() if each is not None)
            return ", ".join(f"{key}={_text(key, each, inner_metric, unit_of)}" for key, each in shown)
        case list():
            return " / ".join(_text(name, each, metric, unit_of) for each in value[:_MAX_ITEMS])
    return str(value)


def _number(name: str, value: float, metric: str, unit: ScoreUnit | None) -> str:
    if metric and name in _METRIC_VALUES:
        return formats.metric_value(value, metric, unit)
    if metric and name.startswith("effect"):
        # An effect says how much worse, so its sign does not depend on which way a score's scale runs.
        return formats.change(-value if unit and not unit.higher_is_better else value, metric, unit)
    if name.endswith("_usd"):
        return formats.usd(value)
    if name.endswith("seconds"):
        return formats.duration(value)
    if name.endswith(("share", "_rate")):
        return formats.percent(value)
    return f"{value:,}" if isinstance(value, int) else f"{value:,.4g}"
