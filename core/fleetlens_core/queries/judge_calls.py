"""The `judge_calls` table, which enforces each judge's hourly cap and records what judging costs."""

from collections.abc import Sequence
from typing import NamedTuple

from fleetlens_core.clock import HOUR
from fleetlens_core.model.judge_call import NOT_CALLED, JudgeCall, Result
from fleetlens_core.store import Store, Values

TABLE = "judge_calls"

_MAX_TOTALS = 1_000
# A call counts until an hour after its end, because it may have reached the judge at any time before that.
# No call takes an hour, so the condition on `started_at` only saves reading.
_COUNTS_AGAINST_CAP = (
    f"judge = {{judge:String}} AND started_at > {{now:Int64}} - {2 * HOUR}"
    f" AND ended_at >= {{now:Int64}} - {HOUR}"
    f" AND result NOT IN {tuple(each.value for each in NOT_CALLED)}"
)


def save_calls(store: Store, calls: Sequence[JudgeCall]) -> None:
    store.insert(TABLE, calls)


def calls_in_last_hour(store: Store, judge: str, now: int) -> int:
    store.await_replicas(TABLE)
    sql = f"SELECT count() FROM judge_calls FINAL WHERE {_COUNTS_AGAINST_CAP}"
    return int(store.scalar(sql, {"judge": judge, "now": now}))


def start_times_in_last_hour(store: Store, judge: str, now: int) -> list[tuple[int, int]]:
    """Return each second in which such calls began, as a time, and their number. The oldest comes first."""
    return store.rows(
        "SELECT intDiv(started_at, 1000000000) * 1000000000 AS second, count() FROM judge_calls FINAL"
        f" WHERE {_COUNTS_AGAINST_CAP} GROUP BY second ORDER BY second",
        {"judge": judge, "now": now},
    )


def grader_of_period(store: Store, judge: str, since: int, until: int, limits: Values) -> int | None:
    """Return the judge's last grader before `until`, or None if it has scored nothing since `since`.

    Runs that were sent late are judged after `until`. If there are only such scores, their last one decides.
    """
    grader: int | None = store.scalar(
        f"SELECT grader FROM judge_calls WHERE judge = {{judge:String}} AND result = '{Result.SCORED.value}'"
        " AND started_at >= {since:Int64} ORDER BY started_at < {until:Int64} DESC, started_at DESC LIMIT 1",
        {"judge": judge, "since": since, "until": until},
        limits,
    )
    return grader


class CallTotals(NamedTuple):
    """The sums for one judge and one result."""

    judge: str
    result: str
    calls: int
    input_tokens: int | None
    output_tokens: int | None
    cost_usd: float | None
    priced_calls: int
    last_at: int
    last_error: str


def call_totals(store: Store, since: int, until: int, limits: Values = None) -> list[CallTotals]:
    rows = store.rows(
        "SELECT judge, result, count(), sum(input_tokens), sum(output_tokens), sum(cost_usd),"
        " count(cost_usd), max(started_at), argMax(error, started_at) FROM judge_calls FINAL"
        " WHERE started_at BETWEEN {since:Int64} AND {until:Int64}"
        f" GROUP BY judge, result ORDER BY judge, result LIMIT {_MAX_TOTALS}",
        {"since": since, "until": until},
        limits,
    )
    return [CallTotals(*row) for row in rows]
