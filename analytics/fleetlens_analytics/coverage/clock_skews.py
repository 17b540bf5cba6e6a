"""For the coverage report: the services that send spans from a wrong clock."""

from dataclasses import dataclass
from typing import Any

from fleetlens_analytics.runs.clock_offsets import MEASURE, TOLERANCE, is_corrected
from fleetlens_core.clock import DAY, HOUR, MINUTE, SECOND
from fleetlens_core.store import Store, Values

_MOST_SERVICES = 100
_SKEWS = f"""
    SELECT substring(measure.1, {len(MEASURE) + 1}) AS sender, count() AS moved,
        quantileExactLow(measure.2), max(measure.2) - min(measure.2), max(last_seen),
        argMax(trace_id, last_seen),
        arraySort(groupUniqArrayIf(5)(toString(dimensions['node']) AS node, sender = service AND node != ''))
    FROM summaries FINAL ARRAY JOIN measures AS measure
    WHERE RUNS AND startsWith(measure.1, '{MEASURE}')
    GROUP BY sender ORDER BY moved DESC, sender LIMIT {_MOST_SERVICES}
"""
_CORRECTED = (
    "Spans come from a clock that is {}. Runs and findings are dated by Fleetlens's clock, but stored and"
    " forwarded spans keep the times that were sent."
)
_KEPT = "Spans come from a clock that is {}, or are held up on the way. Runs keep the times that were sent."
_FIX = (
    "Synchronise the clock of the host that sent the example, with NTP for instance. A whole number of hours"
    " is often local time taken for UTC."
)
_IF_BEHIND = " If the clock is right, look for a queue on the way that holds every span this long."


@dataclass(frozen=True, kw_only=True)
class ClockSkew:
    service: str
    offset_seconds: float
    """The median of its runs'. Negative is behind."""
    runs: int
    nodes: list[str]
    last_seen: int
    example: str
    """A trace id."""
    problem: str
    fix: str


def offset_text(seconds: float) -> str:
    """Such as `2 h 5 min behind`."""
    days, rest = divmod(round(abs(seconds) * SECOND / MINUTE) * MINUTE, DAY)
    parts = ((days, "day" if days == 1 else "days"), (rest // HOUR, "h"), (rest % HOUR // MINUTE, "min"))
    size = " ".join(f"{number:,} {unit}" for number, unit in parts if number)
    return f"{size} {'behind' if seconds < 0 else 'ahead'}"


def clock_skews(store: Store, runs: str, values: dict[str, Any], limits: Values) -> list[ClockSkew]:
    """Those with the most runs first. `runs` is a condition on summaries."""
    found = []
    for service, moved, offset, spread, last_seen, example, nodes in store.rows(
        _SKEWS.replace("RUNS", runs), values, limits
    ):
        others = " Some of these runs have other offsets." if spread * SECOND > TOLERANCE else ""
        found.append(
            ClockSkew(
                service=service,
                offset_seconds=offset,
                runs=moved,
                nodes=nodes,
                last_seen=last_seen,
                example=example,
                problem=(_CORRECTED if is_corrected(offset * SECOND) else _KEPT).format(offset_text(offset))
                + others,
                fix=_FIX + (_IF_BEHIND if offset < 0 else ""),
            )
        )
    return found
