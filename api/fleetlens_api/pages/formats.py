"""Template filters that format values for people, with units. An unknown value is a dash, never 0."""

import re
from collections.abc import Iterable, Mapping
from datetime import datetime

from markupsafe import Markup, escape

from fleetlens_analytics.cohorts.metrics import LATENCY, SCORE, is_share
from fleetlens_analytics.cohorts.score_units import ScoreUnit
from fleetlens_analytics.cohorts.wording import cohort_words
from fleetlens_api.models.findings import Finding
from fleetlens_api.models.runs import FigureBound
from fleetlens_api.pages.readable import readable
from fleetlens_api.services.parameters import to_nanoseconds
from fleetlens_core.clock import SECOND, to_datetime
from fleetlens_core.model.certainty import SUM_REASONS, Bound, bound_of_sum, qualified
from fleetlens_core.model.kinds import Kind
from fleetlens_core.model.loop import Pattern
from fleetlens_core.model.symptom import SYMPTOM, description
from fleetlens_core.text import plural

UNKNOWN = "\N{EN DASH}"

_SOURCE_LABELS = {
    "system": "System prompt",
    "user": "The user's messages",
    "assistant": "The model's replies",
}
_METRIC_LABELS = {
    "cost_usd": "Cost per run",
    "environment_cost_usd": "Environment cost per run",
    LATENCY: "Latency",
    "tokens": "Tokens per run",
    "exhaustion_rate": "Context exhaustion rate",
}


def words(name: str) -> str:
    """Turn `context_risk` into `Context risk`."""
    text = name.replace("_", " ")
    return text[:1].upper() + text[1:]


def prose(text: str) -> Markup:
    """Render one of Fleetlens's own sentences, with the text between backquotes as code."""
    parts = enumerate(text.split("`"))
    return Markup("").join(Markup("<code>{}</code>").format(part) if at % 2 else part for at, part in parts)


def known(text: str | None) -> str:
    return text or UNKNOWN


def count(value: float | None) -> str:
    return UNKNOWN if value is None else f"{value:,.0f}"


def compact(value: float | None) -> str:
    """Format a number with three significant digits, such as `128k`."""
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


def bounded(text: str, bound: FigureBound | Bound | None, left_out: int = 0) -> Markup:
    """Mark a figure that is not exact. `bound` is a run's, or that of a sum that leaves out some runs."""
    if left_out:
        bound = bound_of_sum(True, bound in (Bound.AT_MOST, Bound.ESTIMATE))
    if bound is None:
        return escape(text)
    if isinstance(bound, Bound):
        bound = FigureBound(bound=bound, reason=SUM_REASONS[bound])
    return Markup('<span title="{}">{}</span>').format(bound.reason, qualified(text, bound.bound))


def sentences(texts: Iterable[str]) -> list[str]:
    """Return the distinct sentences of some texts."""
    return list(dict.fromkeys(each for text in texts for each in re.split(r"(?<=\.) ", text)))


def why_inexact(bound: Bound) -> str:
    return SUM_REASONS[bound]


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
    at = to_datetime(moment if isinstance(moment, int) else to_nanoseconds(moment))
    return Markup('<time datetime="{}">{}</time>').format(at.isoformat(), f"{at:%Y-%m-%d %H:%M:%S} UTC")


def ago(moment: datetime | int, now: int) -> Markup:
    at = moment if isinstance(moment, int) else to_nanoseconds(moment)
    seconds = max(1, (now - at) // SECOND)
    rough = duration(seconds if seconds < 60 else seconds // 60 * 60)
    return Markup('<time datetime="{}">{} ago</time>').format(to_datetime(at).isoformat(), rough)


def metric_label(metric: str) -> str:
    if metric.startswith(SCORE):
        return f"Score: {metric.removeprefix(SCORE)}"
    if metric.startswith(SYMPTOM):
        return f"Symptom: {metric.removeprefix(SYMPTOM).replace('_', ' ')}"
    return _METRIC_LABELS.get(metric, words(metric))


def symptom_description(name: str) -> str:
    text = description(name)
    return f"{text[0].upper()}{text[1:]}."


def metric_value(value: float | None, metric: str, unit: ScoreUnit | None = None) -> str:
    """Format a value in the metric's own unit. A score's value is its quality, and `unit` is its scale."""
    if unit and value is not None:
        return unit.text(value)
    if is_share(metric):
        # A value that was adjusted for the mix of work can be slightly under 0 or over 1.
        return percent(value if value is None else min(max(0.0, value), 1))
    if metric.endswith("_usd"):
        return usd(value)
    return duration(value) if metric == LATENCY else compact(value)


def change(value: float | None, metric: str, unit: ScoreUnit | None = None) -> str:
    """Format a difference: on a score's own scale, in points for a rate, otherwise as a relative change."""
    if value is None:
        return UNKNOWN
    if unit:
        return unit.change_text(value)
    return f"{value * 100:+z.1f} pts" if is_share(metric) else f"{value:+z.1%}"


def cohort(values: Mapping[str, str]) -> str:
    return ", ".join(f"{name}={value or '(none)'}" for name, value in values.items()) or "the whole fleet"


def span_title(name: str, tool: str) -> str:
    """Some frameworks give every tool's span the same name. The tool's own name then says more."""
    return tool if tool not in name else name or "(no name)"


def finding_label(finding: Finding) -> str:
    if finding.kind is Kind.LOOP:
        return loop_label(finding.evidence.get("pattern"), finding.informational)
    return words(finding.kind)


def loop_label(pattern: str | None, suspected: bool) -> str:
    """The kind `loop` also covers a run that is only large, and one that may still be making progress."""
    if pattern == Pattern.RUNAWAY:
        return "Unusually large"
    return "Suspected loop" if suspected else "Loop"


def source_label(source: str) -> str:
    """Name a part of a prompt, such as `system` or `tool:fetch`."""
    tool = source.removeprefix("tool:")
    return f"Results of {tool}" if tool != source else _SOURCE_LABELS.get(source, words(source))


FILTERS = (
    ago, bounded, cohort, cohort_words, compact, count, duration, finding_label, known, loop_label,
    metric_label, percent, plural, prose, readable, sentences, source_label, span_title, symptom_description,
    usd, when, why_inexact, words,
)  # fmt: skip
