"""Reads and writes the `ot` member of `tracestate`, for OpenTelemetry's consistent probability sampling.

Each trace has a 56-bit random value, and is kept if that value is at least the rejection threshold. In the
`ot` member, `th` is the threshold and `rv` is an explicit random value.
"""

import re
from functools import lru_cache

NEVER = 1 << 56
"""The threshold at which no trace is kept."""

_THRESHOLD = re.compile(r"[0-9a-f]{1,14}")
_RANDOM_VALUE = re.compile(r"[0-9a-f]{14}")
_MAX_MEMBERS = 32  # the limit in W3C Trace Context
_SIGNIFICANT_BITS = 16  # the four hex digits of precision that the specification advises


@lru_cache(maxsize=256)
def threshold_for(chance: float) -> int:
    """Return the rejection threshold that keeps a trace with this probability."""
    kept = round(min(max(chance, 0.0), 1.0) * NEVER)
    # Round to four hex digits, not counting the threshold's leading `f` digits.
    unit = 1 << max(0, (kept.bit_length() + 3) // 4 * 4 - _SIGNIFICANT_BITS)
    return NEVER - (kept + unit // 2) // unit * unit


def chance_of(threshold: int) -> float:
    """Return the probability that a trace is kept at this threshold."""
    return (NEVER - threshold) / NEVER


def randomness(trace_id: str, trace_state: str) -> int:
    """Return the trace's random value: `rv` if there is one, or else the last 56 bits of the trace id."""
    explicit = _ot_fields(trace_state).get("rv", "")
    return int(explicit if _RANDOM_VALUE.fullmatch(explicit) else trace_id[-14:], 16)


def sent_threshold(trace_state: str) -> int | None:
    """Return the threshold that an upstream sampler recorded, if any."""
    text = _ot_fields(trace_state).get("th", "")
    return int(text.ljust(14, "0"), 16) if _THRESHOLD.fullmatch(text) else None


def with_threshold(trace_state: str, threshold: int | None) -> str:
    """Return `trace_state` with `th` set, or removed if `threshold` is None. Everything else is kept."""
    fields = [field for field in _ot_member(trace_state).split(";") if field and not field.startswith("th:")]
    if threshold is not None:
        fields.insert(0, "th:" + (f"{threshold:014x}".rstrip("0") or "0"))
    others = [member for member in _members(trace_state) if not member.startswith("ot=")]
    return ",".join([*(["ot=" + ";".join(fields)] if fields else []), *others][:_MAX_MEMBERS])


def _members(trace_state: str) -> list[str]:
    return [member for part in trace_state.split(",") if (member := part.strip())]


def _ot_member(trace_state: str) -> str:
    return next((member[3:] for member in _members(trace_state) if member.startswith("ot=")), "")


def _ot_fields(trace_state: str) -> dict[str, str]:
    return (
        dict(field.partition(":")[::2] for field in _ot_member(trace_state).split(";")) if trace_state else {}
    )
