"""What judging has cost, and why calls gave no score."""

from collections.abc import Iterable, Sequence
from datetime import datetime
from typing import TypeVar

from fleetlens_analytics.cohorts.selection import Answer
from fleetlens_core.clock import to_datetime
from fleetlens_core.model.judge_call import NOT_CALLED, Result
from fleetlens_core.queries.judge_calls import CallTotals, call_totals, calls_in_last_hour
from fleetlens_core.settings import Settings
from fleetlens_core.store import Store

N = TypeVar("N", int, float)


class JudgeUsage(Answer):
    name: str
    model: str | None
    question: str | None
    runs_per_hour: int | None
    """These three are null for a judge that is no longer configured."""
    calls_in_last_hour: int
    """What counts against `runs_per_hour` now, whatever the time range."""
    calls: int
    """The requests that were sent: `scored`, `pending` and all the `failures`."""
    scored: int
    pending: int
    """Calls that are in progress, or whose process stopped before they ended."""
    failures: dict[str, int]
    """Calls that gave no score, by cause: `timeout`, `rate_limited`, `http_error`, `unreachable`,
    `bad_answer` or `too_large`."""
    skipped: dict[str, int]
    """Chosen runs for which nothing was sent, by cause: `no_content` or `waited_too_long`."""
    input_tokens: int | None
    output_tokens: int | None
    """The sums of what the judge reported. Null if it reported none."""
    cost_usd: float | None
    """The cost of the `priced_calls`. Null if no call has both token counts and a known price."""
    priced_calls: int
    last_scored_at: datetime | None
    last_failed_at: datetime | None
    last_error: str | None


def judge_usage(store: Store, settings: Settings, since: int, until: int) -> list[JudgeUsage]:
    """Return the configured judges, and then any others that were called in the time range."""
    totals = call_totals(store, since, until, settings.queries.limits())
    names = dict.fromkeys([*(judge.name for judge in settings.judges), *(row.judge for row in totals)])
    return [_usage(store, settings, name, [row for row in totals if row.judge == name]) for name in names]


def _usage(store: Store, settings: Settings, name: str, totals: Sequence[CallTotals]) -> JudgeUsage:
    judge = next((judge for judge in settings.judges if judge.name == name), None)
    sent = {row.result: row for row in totals if row.result not in NOT_CALLED}
    scored, pending = sent.get(Result.SCORED), sent.get(Result.PENDING)
    failed = [row for row in sent.values() if row not in (scored, pending)]
    last_failed = max(failed, key=lambda row: row.last_at, default=None)
    return JudgeUsage(
        name=name,
        model=judge.model if judge else None,
        question=judge.question if judge else None,
        runs_per_hour=judge.runs_per_hour if judge else None,
        calls_in_last_hour=calls_in_last_hour(store, name, store.now()),
        calls=sum(row.calls for row in sent.values()),
        scored=scored.calls if scored else 0,
        pending=pending.calls if pending else 0,
        failures={row.result: row.calls for row in failed},
        # A run that was over the cap stays in the queue, so it is not skipped.
        skipped={row.result: row.calls for row in totals if row.result not in (*sent, Result.OVER_CAP)},
        input_tokens=_known_sum(row.input_tokens for row in totals),
        output_tokens=_known_sum(row.output_tokens for row in totals),
        cost_usd=_known_sum(row.cost_usd for row in totals),
        priced_calls=sum(row.priced_calls for row in totals),
        last_scored_at=to_datetime(scored.last_at) if scored else None,
        last_failed_at=to_datetime(last_failed.last_at) if last_failed else None,
        last_error=last_failed.last_error if last_failed else None,
    )


def _known_sum(values: Iterable[N | None]) -> N | None:
    known = [value for value in values if value is not None]
    return sum(known) if known else None
