"""The URL parameters that several pages take: the time period, and conditions on dimensions."""

from dataclasses import dataclass
from datetime import datetime
from typing import Annotated, Literal

from fastapi import Depends, Query, Request

from fleetlens_api.dependencies import SettingsDep
from fleetlens_api.errors import ApiError, Code
from fleetlens_api.pages.forms import checking
from fleetlens_api.services.parameters import parse_dimensions, to_nanoseconds
from fleetlens_core.clock import DAY, HOUR, MINUTE, rfc3339
from fleetlens_core.settings import Settings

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
_MAX_COHORT_CONDITIONS = 8
_MAX_LIST_CONDITIONS = 17  # a link from a comparison has its filter, one side and a task category


def time_step(length: int, max_steps: int) -> int:
    """Return the shortest round duration that divides `length` into at most `max_steps` steps."""
    return next((step for step in _TIME_STEPS if length <= step * max_steps), length // max_steps)


@dataclass(frozen=True)
class Period:
    """The time range that a page covers."""

    name: PeriodName | None
    """None if the URL gives the start of the period, and not its length."""
    since: int
    until: int
    fixed: bool
    """True if the URL gives the end of the period. Otherwise the period ends now."""

    def step(self, max_steps: int) -> int:
        return time_step(self.until - self.since, max_steps)

    @property
    def query(self) -> dict[str, str]:
        """The URL parameters that give another page the same period."""
        start = {"period": self.name} if self.name else {"since": rfc3339(self.since)}
        return start | ({"until": rfc3339(self.until)} if self.fixed else {})

    @property
    def pinned(self) -> dict[str, str]:
        """Like `query`, but the period does not move with the clock. For a link to runs that were counted."""
        return {"since": rfc3339(self.since), "until": rfc3339(self.until)}


def _named_period(name: PeriodName, until: int, fixed: bool) -> Period:
    return Period(name, max(0, until - PERIODS[name]), until, fixed)


def period_covering(since: int, until: int, now: int) -> Period:
    """Return the shortest period that covers the time range. If none does, return the longest."""
    longest = max(PERIODS, key=PERIODS.__getitem__)
    name = next((name for name, length in PERIODS.items() if until - since <= length), longest)
    return _named_period(name, until, fixed=until < now)


def _time(field: str, text: str) -> int:
    try:
        return to_nanoseconds(datetime.fromisoformat(text.strip()))
    except ValueError:
        raise ApiError(Code.INVALID, f"{field}: write a date and time, such as 2026-01-31 09:00.") from None


async def _period(
    request: Request, period: PeriodName = "24h", since: FormText = "", until: FormText = ""
) -> Period:
    """`since`, if it is given, takes the place of `period`."""
    end = _time("until", until) if until else request.app.state.clock.now()
    if not since:
        return _named_period(period, end, fixed=bool(until))
    if (start := _time("since", since)) >= end:
        raise ApiError(Code.INVALID, f"since: the start must be before {'the end' if until else 'now'}.")
    return Period(None, start, end, fixed=bool(until))


async def _given_conditions(
    where: Annotated[tuple[FormText, ...], Query()] = (),
    name: FormText = "",
    value: Annotated[str, Query(max_length=900)] = "",
) -> list[str]:
    """Return the `DIMENSION=VALUE` conditions in the URL, and then the one that the form has just added."""
    added = [f"{name}={value.strip()}"] if name and value.strip() else []
    return list(filter(None, [*where, *added]))


_GivenConditions = Annotated[list[str], Depends(_given_conditions)]


def _checked(conditions: list[str], most: int, settings: Settings) -> list[str]:
    if len(conditions) > most or not all("=" in each for each in conditions):
        raise ApiError(Code.INVALID, f"where: use at most {most} conditions, each as DIMENSION=VALUE.")
    with checking("where"):
        parse_dimensions(conditions, settings)
    return conditions


async def _where(settings: SettingsDep, given: _GivenConditions) -> list[str]:
    return _checked(list(dict.fromkeys(given)), _MAX_LIST_CONDITIONS, settings)


async def _cohort_where(settings: SettingsDep, given: _GivenConditions) -> list[str]:
    latest = {each.partition("=")[0]: each for each in given}
    return _checked(list(latest.values()), _MAX_COHORT_CONDITIONS, settings)


PeriodDep = Annotated[Period, Depends(_period)]
WhereDep = Annotated[list[str], Depends(_where)]
"""For a list, which allows several values of one dimension."""
CohortWhereDep = Annotated[list[str], Depends(_cohort_where)]
"""For a cohort, which has one value of each dimension. A new value replaces the old one."""
