"""The stretch of time that a page covers."""

from dataclasses import dataclass
from typing import Annotated, Literal

from fastapi import Depends, Request

from fleetlens_api.parameters import Until, instant
from fleetlens_core.clock import DAY, HOUR, MINUTE, rfc3339

PeriodName = Literal["1h", "6h", "24h", "7d", "30d", "90d"]
PERIODS: dict[PeriodName, int] = {
    "1h": HOUR,
    "6h": 6 * HOUR,
    "24h": DAY,
    "7d": 7 * DAY,
    "30d": 30 * DAY,
    "90d": 90 * DAY,
}

_STEPS = (MINUTE, 5 * MINUTE, 15 * MINUTE, 30 * MINUTE, HOUR, 3 * HOUR, 6 * HOUR, 12 * HOUR, DAY, 7 * DAY)


def step_for(length: int, most_steps: int) -> int:
    """The shortest round step that divides a length into no more than so many."""
    return next((step for step in _STEPS if length <= step * most_steps), length // most_steps)


@dataclass(frozen=True)
class Period:
    name: PeriodName
    until: int
    fixed: bool
    """Whether the address names its end. Otherwise it ends now."""

    @property
    def since(self) -> int:
        return max(0, self.until - PERIODS[self.name])

    def step(self, most_steps: int) -> int:
        return step_for(PERIODS[self.name], most_steps)

    @property
    def query(self) -> dict[str, str]:
        """The parameters that give another page the same period."""
        return {"period": self.name} | ({"until": rfc3339(self.until)} if self.fixed else {})


def covering(since: int, until: int, now: int) -> Period:
    """The shortest period that holds this time, or else the longest."""
    name = next(
        (name for name, length in PERIODS.items() if until - since <= length),
        max(PERIODS, key=PERIODS.__getitem__),
    )
    return Period(name, until, fixed=until < now)


async def _period(request: Request, period: PeriodName = "24h", until: Until = None) -> Period:
    return Period(period, instant(until) if until else request.app.state.store.clock.now(), bool(until))


PeriodDep = Annotated[Period, Depends(_period)]
