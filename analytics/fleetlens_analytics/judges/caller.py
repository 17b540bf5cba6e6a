"""Calls one judge about the runs that were chosen for it, within its hourly cap, and stores the results."""

import logging
import secrets
import threading
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass

from msgspec.structs import replace
from prometheus_client import Counter

from fleetlens_analytics.judges.client import Answer, JudgeClient
from fleetlens_analytics.judges.prompt import messages_for
from fleetlens_analytics.judges.steering import Choice
from fleetlens_analytics.runs.conversation import read_conversation
from fleetlens_analytics.runs.prices import cost
from fleetlens_analytics.runs.revision import report_fault
from fleetlens_core.clock import MINUTE, SECOND, nanoseconds
from fleetlens_core.model.judge_call import JudgeCall, Result
from fleetlens_core.model.run import Run
from fleetlens_core.model.score import JUDGE_GRADER, Score, Source
from fleetlens_core.model.step import Step
from fleetlens_core.queries.judge_calls import calls_in_last_hour, save_calls
from fleetlens_core.queries.notes import is_erased
from fleetlens_core.queries.scores import publish_scores
from fleetlens_core.queries.summaries import find_summaries
from fleetlens_core.settings import Settings
from fleetlens_core.settings.judges import JudgeSettings
from fleetlens_core.store import Store
from fleetlens_core.store.errors import OverLimitError, StoreError
from fleetlens_core.store.fence import fence_of

_LOG = logging.getLogger(__name__)
_RESULTS = Counter("fleetlens_judge_runs", "Runs chosen for a judge, by result.", ["judge", "result"])
_TOKENS = Counter("fleetlens_judge_tokens", "Tokens that judges reported.", ["judge", "direction"])
_COST = Counter("fleetlens_judge_cost_usd", "Cost of the judge calls whose price is known.", ["judge"])

MAX_REASON_CHARS = 600
_MAX_START_DELAY = MINUTE  # between recording a call and making it
_CAP_PAUSE = 10 * SECOND
_MIN_PAUSE, _MAX_PAUSE = 2 * SECOND, 5 * MINUTE  # after a 429
_LOG_EVERY = 10 * MINUTE
_UNANSWERED = (Result.TIMEOUT, Result.RATE_LIMITED, Result.HTTP_ERROR, Result.UNREACHABLE)

Redact = Callable[[Sequence[Score]], list[Score]]
"""The collector's redaction. Analytics may not import the collector, so the command passes this in."""


@dataclass(frozen=True)
class _Pending:
    call: JudgeCall
    choice: Choice
    run_ended_at: int


class Caller:
    """Holds the chosen runs, the calls in progress, and results that are not yet stored.

    Each call has a thread, so a judge that hangs holds up nothing. These threads never use the store.
    """

    def __init__(
        self, judge: JudgeSettings, settings: Settings, store: Store, *, for_files: bool = False
    ) -> None:
        """With `for_files`, a score is dated at the end of its run, and failures are not logged."""
        self.judge = judge
        self.queue: deque[Choice] = deque()
        self.resume_at = 0
        """No call starts before this time."""
        self.unanswered_in_a_row = 0
        self._settings, self._store, self._for_files = settings, store, for_files
        self._client = JudgeClient(judge, fence_of(store))
        self._pending: dict[Future[Answer], _Pending] = {}
        self._unsaved_calls: list[JudgeCall] = []
        self._unsaved_scores: list[Score] = []
        self._log_after = 0
        self._free_calls = 0
        """What the cap allowed at the last count. This only plans, and `_reserve` enforces the cap."""
        for result in set(Result) - {Result.PENDING}:
            _RESULTS.labels(judge.name, result.value)

    @property
    def in_progress(self) -> list[Future[Answer]]:
        return list(self._pending)

    @property
    def can_start(self) -> bool:
        has_room = len(self._pending) < self.judge.concurrency
        return bool(self.queue) and has_room and self._store.clock.now() >= self.resume_at

    def start_calls(self) -> None:
        """Start as many calls as the judge's `concurrency` and cap allow."""
        if not self.can_start:
            return
        store, judge = self._store, self.judge
        count = min(len(self.queue), judge.concurrency - len(self._pending))
        if self._free_calls < count:
            self._count_free_calls(store.now())
        if (count := min(count, self._free_calls)) <= 0:
            self.resume_at = store.clock.now() + _CAP_PAUSE
            return
        choices = [self.queue[at] for at in range(count)]
        runs = find_summaries(store, [choice.trace_id for choice in choices])
        wanted = [
            (each, runs[each.trace_id]) for each in choices if self._needs_score(runs.get(each.trace_id))
        ]
        prepared = [(choice, run, self._messages(run)) for choice, run in wanted]
        ready = [(choice, run, messages) for choice, run, messages in prepared if messages]
        if (calls := self._reserve(len(ready))) is None:
            self.resume_at = store.clock.now() + secrets.randbelow(_CAP_PAUSE)
            return
        for _ in choices:
            self.queue.popleft()
        self._skip(len(prepared) - len(ready), Result.NO_CONTENT)
        for call, (choice, run, messages) in zip(calls, ready, strict=True):
            future: Future[Answer] = Future()
            self._pending[future] = _Pending(call, choice, run.ended_at)
            # A daemon thread does not delay a shutdown, as the threads of an executor would.
            threading.Thread(target=self._ask, args=(messages, future), daemon=True).start()

    def save_results(self, redact: Redact | None) -> None:
        """Store the results of the calls that have ended. Without `redact`, reasons are not stored."""
        if ended := [future for future in self._pending if future.done()]:
            now = self._store.now()
            for future in ended:
                self._finish(self._pending.pop(future), future.result(), now)
        if scores := self._unsaved_scores:
            # The reason is cut after redaction. Otherwise the cut could hide a secret from its pattern.
            scores = redact(scores) if redact else [replace(score, reason="") for score in scores]
            publish_scores(self._store, [replace(each, reason=_shortened(each.reason)) for each in scores])
            self._unsaved_scores = []
        save_calls(self._store, self._unsaved_calls)
        self._unsaved_calls = []

    def give_up(self) -> None:
        """Drop the chosen runs that have not been started."""
        self._skip(len(self.queue), Result.WAITED_TOO_LONG)
        self.queue.clear()

    def _needs_score(self, run: Run | None) -> bool:
        """A run may have been erased since it was chosen, or judged just before a restart."""
        if run is None or run.measures.get(JUDGE_GRADER + self.judge.name) == self.judge.grader:
            return False
        return not is_erased(self._store, run.trace_id)

    def _messages(self, run: Run) -> list[dict[str, str]]:
        """Return the request's messages, or none if the run has no conversation that can be read."""
        try:
            conversation = read_conversation(self._store, run, self._settings)
            if conversation.has_content:
                return messages_for(self.judge.question, conversation, self.judge.max_transcript_chars)
        except Exception as error:  # one odd run must not stop the judge
            if isinstance(error, StoreError) and not isinstance(error, OverLimitError):
                raise
            report_fault("reading a conversation", run.trace_id)
        return []

    def _reserve(self, count: int) -> list[JudgeCall] | None:
        """Record calls before they are made. Return None if they would exceed the cap.

        The rows are written first and counted afterwards. If two leaders do this at once, at least one of
        them sees the other's rows. A crash can only leave a call counted that was never made.
        """
        if not count:
            return []
        store, judge = self._store, self.judge
        now = store.now()
        latest_end = now + _MAX_START_DELAY + nanoseconds(judge.timeout)
        calls = [self._new_call(now, latest_end) for _ in range(count)]
        save_calls(store, calls)
        self._count_free_calls(now)
        if self._free_calls >= 0 and store.now() - now < _MAX_START_DELAY:
            return calls
        for call in calls:
            self._record(replace(call, result=Result.OVER_CAP))
        return None

    def _count_free_calls(self, now: int) -> None:
        self._free_calls = self.judge.runs_per_hour - calls_in_last_hour(self._store, self.judge.name, now)

    def _ask(self, messages: list[dict[str, str]], future: Future[Answer]) -> None:
        try:
            future.set_result(self._client.ask(messages, self._store.clock.now()))
        except Exception as error:  # its text could quote the key
            future.set_result(Answer(Result.UNREACHABLE, f"the call failed: {type(error).__name__}"))

    def _finish(self, pending: _Pending, answer: Answer, now: int) -> None:
        judge = self.judge
        call = replace(pending.call, ended_at=now, result=answer.result, error=answer.error)
        call.input_tokens, call.output_tokens = answer.input_tokens, answer.output_tokens
        priced = Step(trace_id="", span_id="", model=judge.model, started_at=call.started_at)
        priced.input_tokens, priced.output_tokens = answer.input_tokens, answer.output_tokens
        call.cost_usd = cost(priced, self._settings)
        self._record(call)
        self.unanswered_in_a_row = self.unanswered_in_a_row + 1 if answer.result in _UNANSWERED else 0
        if answer.result is Result.RATE_LIMITED or answer.retry_after:
            self.resume_at = self._store.clock.now() + min(
                max(answer.retry_after or 0, _MIN_PAUSE), _MAX_PAUSE
            )
        if answer.result is Result.SCORED:
            score = Score(
                trace_id=pending.choice.trace_id,
                name=judge.name,
                value=float(answer.passed),
                label="pass" if answer.passed else "fail",
                source=Source.JUDGE,
                scored_at=pending.run_ended_at if self._for_files else now,
                reason=answer.reason,
                chance=pending.choice.chance,
                grader=judge.grader,
            )
            self._unsaved_scores.append(score)
        elif now >= self._log_after and not self._for_files:
            self._log_after = now + _LOG_EVERY
            _LOG.warning("The judge %s gave no score: %s. See /judges for counts.", judge.name, answer.error)

    def _skip(self, runs: int, result: Result) -> None:
        now = self._store.clock.now()
        for _ in range(runs):
            self._record(replace(self._new_call(now, now), result=result))

    def _new_call(self, started_at: int, ended_at: int) -> JudgeCall:
        name, grader = self.judge.name, self.judge.grader
        return JudgeCall(
            id=secrets.token_hex(12), judge=name, grader=grader, started_at=started_at, ended_at=ended_at
        )

    def _record(self, call: JudgeCall) -> None:
        self._unsaved_calls.append(replace(call, version=1))
        _RESULTS.labels(call.judge, call.result.value).inc()
        for direction, tokens in (("input", call.input_tokens), ("output", call.output_tokens)):
            if tokens is not None:
                _TOKENS.labels(call.judge, direction).inc(tokens)
        if call.cost_usd is not None:
            _COST.labels(call.judge).inc(call.cost_usd)


def wait_for_an_answer(callers: Sequence[Caller], seconds: float | None) -> None:
    """Return when any call ends, when the time is up, or at once if no call is in progress."""
    wait([future for caller in callers for future in caller.in_progress], seconds, FIRST_COMPLETED)


def _shortened(reason: str) -> str:
    text = " ".join("".join(each if each.isprintable() else " " for each in reason).split())
    return text if len(text) <= MAX_REASON_CHARS else text[: MAX_REASON_CHARS - 1] + "…"
