"""The URL parameters that several pages take: the time period, and conditions on dimensions."""

from dataclasses import dataclass
from typing import Annotated, Literal

from fastapi import Depends, Query, Request

from fleetlens_api.dependencies import SettingsDep
from fleetlens_api.errors import ApiError, Code
from fleetlens_api.models.base import Until
from fleetlens_api.services.parameters import parse_dimensions, to_nanoseconds
from fleetlens_core.clock import DAY, HOUR, MINUTE, rfc3339

FormText = Annotated[str, Query(max_length=1000)]
"""A text field of a form. A field that is left blank arrives as an empty string."""

PeriodName = Literal["1h", "6h", "24h", "7d", "30d", "90d"]
PERIODS: dict[PeriodName, int] = {
    "1h": HOUR,
    "6h": 6 * HOUR,
    "24h": DAY,
    "7d": 7 * DAY,
    "30d": 30 * DAY,
    "90d": 90 * DAY,
}

_TIME_STEPS = (
    MINUTE, 5 * MINUTE, 15 * MINUTE, 30 * MINUTE, HOUR, 3 * HOUR, 6 * HOUR, 12 * HOUR, DAY, 7 * DAY,
)  # fmt: skip
_MAX_CONDITIONS = 8


def time_step(length: int, max_steps: int) -> int:
    """Return the shortest round duration that divides `length` into at most `max_steps` steps."""
    return next((step for step in _TIME_STEPS if length <= step * max_steps), length // max_steps)


@dataclass(frozen=True)
class Period:
    """The time range that a page covers."""

    name: PeriodName
    until: int
    fixed: bool
    """True if the URL gives the end of the period. Otherwise the period ends now."""

    @property
    def since(self) -> int:
        return max(0, self.until - PERIODS[self.name])

    def step(self, max_steps: int) -> int:
        return time_step(PERIODS[self.name], max_steps)

    @property
    def query(self) -> dict[str, str]:
        """The URL parameters that give another page the same period."""
        return {"period": self.name} | ({"until": rfc3339(self.until)} if self.fixed else {})


def period_covering(since: int, until: int, now: int) -> Period:
    """Return the shortest period that covers the time range. If none does, return the longest."""
    longest = max(PERIODS, key=PERIODS.__getitem__)
    name = next((name for name, length in PERIODS.items() if until - since <= length), longest)
    return Period(name, until, fixed=until < now)


async def _period(request: Request, period: PeriodName = "24h", until: Until = None) -> Period:
    end = to_nanoseconds(until) if until else request.app.state.store.clock.now()
    return Period(period, end, fixed=bool(until))


async def _where(
    settings: SettingsDep,
    where: Annotated[tuple[FormText, ...], Query()] = (),
    name: FormText = "",
    value: Annotated[str, Query(max_length=900)] = "",
) -> list[str]:
    """Return the `DIMENSION=VALUE` conditions in the URL, plus the one that the form has just added."""
    added = [f"{name}={value.strip()}"] if name and value.strip() else []
    conditions = list(dict.fromkeys(filter(None, [*where, *added])))
    if len(conditions) > _MAX_CONDITIONS or not all("=" in each for each in conditions):
        raise ApiError(
            Code.INVALID, f"where: give up to {_MAX_CONDITIONS} conditions, each as DIMENSION=VALUE."
        )
    parse_dimensions(conditions, settings)  # raises an error for an unknown dimension
    return conditions


PeriodDep = Annotated[Period, Depends(_period)]
WhereDep = Annotated[list[str], Depends(_where)]
