"""Clocks and time conversions. Every instant is an integer number of nanoseconds since the Unix epoch."""

import time
from datetime import UTC, datetime, timedelta
from typing import Protocol

SECOND = 1_000_000_000
MINUTE = 60 * SECOND
HOUR = 60 * MINUTE
DAY = 24 * HOUR

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
END_OF_TIME = 2**63 - 1  # the largest instant that a column can hold
EARLIEST_PLAUSIBLE = 946_684_800 * SECOND  # 2000-01-01; an earlier time is unset or in the wrong unit
LATEST_PLAUSIBLE = EARLIEST_PLAUSIBLE + 100 * 365 * DAY  # for files, which have no time of arrival


class Clock(Protocol):
    simulated: bool

    def now(self) -> int: ...


class WallClock:
    simulated = False

    def now(self) -> int:
        return time.time_ns()


class SteadyClock:
    """For measuring how much time has passed. It cannot be set, and its zero has no meaning."""

    simulated = False
    # On Linux, the monotonic clock stands still while the machine is suspended, and this one does not.
    _SOURCE = getattr(time, "CLOCK_BOOTTIME", time.CLOCK_MONOTONIC)

    def now(self) -> int:
        return time.clock_gettime_ns(self._SOURCE)


class SimulatedClock:
    """A clock for `analyze` and the tests. It moves only when `move_to` is called, and never backwards."""

    simulated = True

    def __init__(self, start: int) -> None:
        self._now = start

    def now(self) -> int:
        return self._now

    def move_to(self, instant: int) -> None:
        self._now = max(self._now, instant)


def plausible(instant: int, now: int) -> bool:
    """Return True if a sender's timestamp is believable. One day ahead is allowed, for a wrong time zone."""
    return EARLIEST_PLAUSIBLE <= instant <= now + DAY


def nanoseconds(duration: timedelta) -> int:
    return duration // timedelta(microseconds=1) * 1000


def from_datetime(moment: datetime) -> int:
    """Convert to nanoseconds. A datetime without a time zone is read as UTC."""
    return nanoseconds((moment if moment.tzinfo else moment.replace(tzinfo=UTC)) - _EPOCH)


def to_datetime(instant: int) -> datetime:
    return _EPOCH + timedelta(microseconds=instant // 1000)


def rfc3339(instant: int) -> str:
    return to_datetime(instant).isoformat(timespec="microseconds").replace("+00:00", "Z")
