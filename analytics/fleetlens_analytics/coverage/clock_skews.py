"""Reports the services that send spans from a wrong clock."""

from dataclasses import dataclass

from fleetlens_analytics.runs.clock_offsets import TOLERANCE, is_corrected
from fleetlens_core.clock import DAY, HOUR, MINUTE, SECOND
from fleetlens_core.queries.summaries.coverage import Period, ServiceOffset, clock_offsets
from fleetlens_core.store import Store, Values

_CORRECTED = (
    "Spans come from a clock that is {}. Runs and findings are dated by Fleetlens's clock, but stored and"
    " forwarded spans keep the times that were sent."
)
_NOT_CORRECTED = (
    "Spans come from a clock that is {}, or they are held up on the way. Runs keep the times that were sent."
)
_FIX = (
    "Synchronise the clock of the host that sent the example run, for example with NTP. An offset of a whole"
    " number of hours often means that local time is sent as UTC."
)
_FIX_IF_BEHIND = " If the clock is correct, look for an upstream queue that delays every span by this long."


@dataclass(frozen=True, kw_only=True)
class ClockSkew:
    service: str
    offset_seconds: float
    """The median offset of the service's runs. It is negative for a clock that is behind."""
    runs: int
    nodes: list[str]
    last_seen: int
    example: str
    """A trace id."""
    problem: str
    fix: str


def offset_text(seconds: float) -> str:
    """Return an offset in words, such as `2 h 5 min behind`."""
    days, rest = divmod(round(abs(seconds) * SECOND / MINUTE) * MINUTE, DAY)
    parts = ((days, "day" if days == 1 else "days"), (rest // HOUR, "h"), (rest % HOUR // MINUTE, "min"))
    size = " ".join(f"{number:,} {unit}" for number, unit in parts if number)
    return f"{size} {'behind' if seconds < 0 else 'ahead'}"


def clock_skews(store: Store, period: Period, limits: Values) -> list[ClockSkew]:
    """Return the services with a wrong clock. Those with the most affected runs come first."""
    return [_describe(offset) for offset in clock_offsets(store, period, limits)]


def _describe(offset: ServiceOffset) -> ClockSkew:
    seconds = offset.median_seconds
    problem = (_CORRECTED if is_corrected(seconds * SECOND) else _NOT_CORRECTED).format(offset_text(seconds))
    if offset.spread_seconds * SECOND > TOLERANCE:
        problem += " Some of these runs have other offsets."
    return ClockSkew(
        service=offset.service,
        offset_seconds=seconds,
        runs=offset.runs,
        nodes=offset.nodes,
        last_seen=offset.last_seen,
        example=offset.example_trace,
        problem=problem,
        fix=_FIX + (_FIX_IF_BEHIND if seconds < 0 else ""),
    )
