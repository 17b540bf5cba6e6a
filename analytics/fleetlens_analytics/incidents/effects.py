"""Effects on different metrics, on one scale."""

_LARGE_FALL = 0.10  # of a score's or a rate's scale
_LARGE_RISE = 0.50  # of the expected tokens, cost or latency


def _in_points(metric: str) -> bool:
    return not metric or metric.startswith("score:") or metric.endswith("_rate")


def effect_size(metric: str, effect: float) -> float:
    """As a multiple of a large effect."""
    return abs(effect) / (_LARGE_FALL if _in_points(metric) else _LARGE_RISE)


def effect_text(metric: str, effect: float) -> str:
    amount = f"{abs(effect) * 100:.1f} points" if _in_points(metric) else f"{abs(effect):.0%}"
    return f"{amount} away from the expected"
