"""OpenTelemetry's consistent probability sampling: the `ot` member of `tracestate`.

A trace is kept when its 56 bits of randomness are at least the rejection threshold.
"""

import re

NEVER = 1 << 56
"""The threshold that no randomness reaches."""

_TH = re.compile(r"[0-9a-f]{1,14}")
_RV = re.compile(r"[0-9a-f]{14}")
_MOST_MEMBERS = 32  # W3C Trace Context
_SIGNIFICANT_BITS = 16  # the four hex digits of precision that the specification advises


def threshold_for(chance: float) -> int:
    kept = round(min(max(chance, 0.0), 1.0) * NEVER)
    # Whole leading `f` digits of the threshold carry no precision.
    unit = 1 << max(0, (kept.bit_length() + 3) // 4 * 4 - _SIGNIFICANT_BITS)
    return NEVER - (kept + unit // 2) // unit * unit


def chance_of(threshold: int) -> float:
    return (NEVER - threshold) / NEVER


def randomness(trace_id: str, trace_state: str) -> int:
    explicit = _fields(trace_state).get("rv", "")
    return int(explicit if _RV.fullmatch(explicit) else trace_id[-14:], 16)


def sent_threshold(trace_state: str) -> int | None:
    """The threshold that an earlier sampler recorded."""
    text = _fields(trace_state).get("th", "")
    return int(text.ljust(14, "0"), 16) if _TH.fullmatch(text) else None


def with_threshold(trace_state: str, threshold: int | None) -> str:
    """Set `th`, or erase it for None. Other keys and members stay as they are."""
    fields = [field for field in _ot(trace_state).split(";") if field and not field.startswith("th:")]
    if threshold is not None:
        fields.insert(0, "th:" + (f"{threshold:014x}".rstrip("0") or "0"))
    others = [member for member in _members(trace_state) if not member.startswith("ot=")]
    return ",".join([*(["ot=" + ";".join(fields)] if fields else []), *others][:_MOST_MEMBERS])


def _members(trace_state: str) -> list[str]:
    return [member for part in trace_state.split(",") if (member := part.strip())]


def _ot(trace_state: str) -> str:
    return next((member[3:] for member in _members(trace_state) if member.startswith("ot=")), "")


def _fields(trace_state: str) -> dict[str, str]:
    return dict(field.partition(":")[::2] for field in _ot(trace_state).split(";")) if trace_state else {}
