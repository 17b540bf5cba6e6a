"""Values as people read them, with their units. What is not known is a dash, never 0."""

from collections.abc import Mapping
from datetime import datetime
from typing import Any

import msgspec
from markupsafe import Markup

from fleetlens_analytics.cohorts.metrics import LATENCY, SCORE
from fleetlens_api.parameters import instant
from fleetlens_core.clock import SECOND, to_datetime
from fleetlens_core.conventions.messages import parsed

UNKNOWN = "\N{EN DASH}"

_LONGEST_TEXT = 20_000  # characters of one value; the export has the rest
_METRIC_NAMES = {
    "cost_usd": "Cost per run",
    "environment_cost_usd": "Environment cost per run",
    LATENCY: "Latency",
    "tokens": "Tokens per run",
    "exhaustion_rate": "Context exhaustion rate",
}


def words(name: str) -> str:
    text = name.replace("_", " ")
    return text[:1].upper() + text[1:]


def prose(text: str) -> Markup:
    """Fleetlens's own sentences mark code with backquotes."""
    parts = enumerate(text.split("`"))
    return Markup("").join(Markup("<code>{}</code>").format(part) if at % 2 else part for at, part in parts)


def known(text: str | None) -> str:
    return text or UNKNOWN


def count(value: float | None) -> str:
    return UNKNOWN if value is None else f"{value:,.0f}"


def counted(value: int, noun: str) -> str:
    return f"{value:,} {noun}{'' if value == 1 else 's'}"


def compact(value: float | None) -> str:
    if value is None:
        return UNKNOWN
    for size, suffix in ((1e9, "B"), (1e6, "M"), (1e3, "k")):
        if abs(value) >= size * 0.9995:
            return f"{value / size:.3g}{suffix}"
    return f"{value:.3g}"


def percent(share: float | None) -> str:
    if share is None:
        return UNKNOWN
    return "<0.1%" if 0 < share < 0.0005 else f"{share:.1%}".replace(".0%", "%")


def usd(value: float | None) -> str:
    if value is None:
        return UNKNOWN
    if 0 < value < 0.00005:
        return "<$0.0001"
    return f"${value:.4f}" if 0 < value < 0.1 else f"${value:,.2f}"


def duration(seconds: float | None) -> str:
    if seconds is None:
        return UNKNOWN
    if seconds < 0.9995:
        return f"{seconds * 1000:.3g} ms" if seconds else "0 s"
    if seconds < 59.95:
        return f"{seconds:.3g} s"
    whole = round(seconds)
    for size, unit, part, part_unit in ((86_400, "d", 3600, "h"), (3600, "h", 60, "min")):
        if whole >= size:
            return _two_units(whole // size, unit, whole % size // part, part_unit)
    return _two_units(whole // 60, "min", whole % 60, "s")


def _two_units(large: int, unit: str, small: int, small_unit: str) -> str:
    return f"{large} {unit} {small} {small_unit}" if small else f"{large} {unit}"


def when(moment: datetime | int | None) -> Markup:
    if moment is None:
        return Markup(UNKNOWN)
    at = to_datetime(moment if isinstance(moment, int) else instant(moment))
    return Markup('<time datetime="{}">{}</time>').format(at.isoformat(), f"{at:%Y-%m-%d %H:%M:%S} UTC")


def ago(moment: datetime | int, now: int) -> Markup:
    at = moment if isinstance(moment, int) else instant(moment)
    seconds = max(1, (now - at) // SECOND)
    rough = duration(seconds if seconds < 60 else seconds // 60 * 60)
    return Markup('<time datetime="{}">{} ago</time>').format(to_datetime(at).isoformat(), rough)


def metric_label(metric: str) -> str:
    if metric.startswith(SCORE):
        return f"Score: {metric.removeprefix(SCORE)}"
    return _METRIC_NAMES.get(metric, words(metric))


def is_share(metric: str) -> bool:
    return metric.startswith(SCORE) or metric.endswith("_rate")


def level(value: float | None, metric: str) -> str:
    """A metric's value in its own unit."""
    if is_share(metric):
        # A level adjusted for the mix of work can fall just outside the scale.
        return percent(value if value is None else min(max(0.0, value), 1))
    if metric.endswith("_usd"):
        return usd(value)
    return duration(value) if metric == LATENCY else compact(value)


def change(value: float | None, metric: str) -> str:
    """A difference: points of the scale for a score or a rate, else a share."""
    if value is None:
        return UNKNOWN
    return f"{value * 100:+.1f} pts" if is_share(metric) else f"{value:+.1%}"


def cohort(values: Mapping[str, str]) -> str:
    return ", ".join(f"{name}={value or '(none)'}" for name, value in values.items()) or "the whole fleet"


def readable(value: Any) -> str:
    """Text as it is and JSON indented, cut to a size that a page can hold."""
    shown = parsed(value) if isinstance(value, str) else value
    if not isinstance(shown, str):
        try:
            shown = msgspec.json.format(msgspec.json.encode(shown), indent=2).decode()
        except RecursionError:
            shown = value if isinstance(value, str) else "(nested too deeply to show)"
    rest = len(shown) - _LONGEST_TEXT
    return f"{shown[:_LONGEST_TEXT]}\n[{rest:,} more characters in the export]" if rest > 0 else str(shown)


FILTERS = (
    ago, change, cohort, compact, count, counted, duration, known, level, metric_label, percent, prose,
    readable, usd, when, words,
)  # fmt: skip
