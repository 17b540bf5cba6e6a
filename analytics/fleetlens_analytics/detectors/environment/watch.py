"""Finds where the environment's failures gather. Pure: it goes by the order and the times of the runs."""

import math
from collections import OrderedDict, deque
from collections.abc import Iterable

from fleetlens_analytics.detectors.environment.attribution import culprit, involved
from fleetlens_analytics.detectors.environment.fault import Fault
from fleetlens_analytics.detectors.environment.rates import Record, Rise
from fleetlens_analytics.detectors.environment.trials import NODE, Suspect, Trial
from fleetlens_core.model.finding import Finding

MOST_FAULTS = 200

# The n-th test must reach log(_CAUTION * n), so the chances of a false alarm sum to log(n) / _CAUTION.
_CAUTION = 500
_FIRST_TEST = 1000
_OVERDUE = 3  # times the threshold; attribution waits no longer for runs on other nodes
_MOST_ACCEPTED = 0.9
_MOST_AGENTS = 300
_MOST_RISES = 10_000
_MOST_SEEN = 100_000


class Watch:
    def __init__(self, findings: Iterable[Finding] = ()) -> None:
        """`findings` are this watch's own from before a restart, oldest first."""
        self._records: OrderedDict[str, Record] = OrderedDict()
        self._rises: dict[Suspect, Rise] = {}
        self._seen: OrderedDict[str, bool] = OrderedDict()
        self._tests = _FIRST_TEST
        self._faults: dict[Suspect, Fault] = {}
        self._ended: list[Fault] = []
        self._counted: dict[Suspect, deque[tuple[int, int]]] = {}
        for fault in map(Fault, findings):
            self._close_period(fault)
            if fault.ended_at is None:
                self._faults[fault.suspect] = fault

    def standing(self) -> dict[str, Fault]:
        return {fault.id: fault for fault in self._faults.values() if not fault.accepted}

    def observe(self, trials: Iterable[Trial]) -> None:
        for trial in trials:
            if self._is_new(trial):
                self._observe(trial)

    def news(self) -> list[Finding]:
        faults, self._ended = [*self._ended, *self._faults.values()], []
        return [finding for fault in faults if (finding := fault.news())]

    def _is_new(self, trial: Trial) -> bool:
        """A run counts once, and once more if a late span or score shows that it was struck after all."""
        struck, before = trial.blame.blow is not None, self._seen.get(trial.trace_id)
        if before is not None and before >= struck:
            return False
        self._seen[trial.trace_id] = struck
        if len(self._seen) > _MOST_SEEN:
            self._seen.popitem(last=False)
        return True

    def _observe(self, trial: Trial) -> None:
        outcomes = trial.outcomes()
        if self._counted and self._was_counted(trial, outcomes):
            return
        reached = [self._faults[suspect] for suspect in outcomes if suspect in self._faults]
        for fault in list(self._faults.values()):
            fault.add(trial, outcomes.get(fault.suspect))
            if fault.ended_at is not None:
                self._retire(fault)
        record = self._record(trial.agent)
        if trial.blame.blow and record.is_retry(trial):
            return
        record.recent.append(trial)
        for fault in reached:
            if fault.accepted and trial.agent in fault.agents:
                self._test(fault.suspect, trial, outcomes[fault.suspect], min(fault.rate, _MOST_ACCEPTED))
        # What a known fault explains is no evidence against anything else, nor part of what is usual.
        if any(_explains(fault.suspect, outcomes) for fault in reached):
            return
        for suspect, failed in outcomes.items():
            watched = (failed or suspect in self._rises) and suspect not in self._faults
            if watched and self._test(suspect, trial, failed, record.usual(suspect)):
                return
        self._tests += 2 * len(outcomes)
        record.add(outcomes)

    def _record(self, agent: str) -> Record:
        if agent not in self._records:
            self._records[agent] = Record(agent)
            if len(self._records) > _MOST_AGENTS:
                self._records.popitem(last=False)
        self._records.move_to_end(agent)
        return self._records[agent]

    def _test(self, suspect: Suspect, trial: Trial, failed: bool, usual: float) -> bool:
        """Whether this run completed the evidence for a fault."""
        rise = self._rises.pop(suspect, None) or Rise()
        if suspect.kind != NODE:
            usual = rise.usual.setdefault(trial.agent, usual)
        rise.add(failed, usual, trial.at)
        threshold = math.log(_CAUTION * self._tests)
        overdue = rise.evidence >= _OVERDUE * threshold
        if failed and rise.evidence >= threshold and self._attribute(suspect, rise, trial, overdue):
            return True
        if rise.evidence and not overdue:
            self._rises[suspect] = rise
            if len(self._rises) > _MOST_RISES:
                del self._rises[next(iter(self._rises))]
        return False

    def _attribute(self, alarmed: Suspect, rise: Rise, last: Trial, overdue: bool) -> bool:
        others = [suspect for suspect in self._faults if suspect != alarmed]
        period = [t for record in self._records.values() for t in record.recent if t.at >= rise.onset]
        trials = involved(alarmed, [trial for trial in period if not _explained(trial, others)])
        trials.sort(key=lambda trial: trial.at)
        nodes = {t.node for agent in {trial.agent for trial in trials} for t in self._records[agent].recent}
        named = culprit(alarmed, trials, several_nodes=len(nodes) > 1, overdue=overdue)
        if named is None or len(self._faults) >= MOST_FAULTS:
            return False
        failures = [trial for trial in trials if trial.outcomes().get(named)]
        agent = failures[-1].agent
        usual = self._rises.get(named, rise if named == alarmed else Rise()).usual.get(agent)
        if worsened := self._faults.get(named):
            worsened.end("worsened", failures[0].at - 1)
            self._retire(worsened)
        usual = usual or self._records[agent].usual(named)
        self._faults[named] = Fault.of(named, trials, usual, len(period), last.at)
        for failure in failures:
            for suspect, failed in failure.outcomes().items():
                if failed:
                    self._rises.pop(suspect, None)
        return True

    def _retire(self, fault: Fault) -> None:
        self._ended.append(self._faults.pop(fault.suspect))
        self._close_period(fault)

    def _close_period(self, fault: Fault) -> None:
        """Runs of this period that arrive late, or again after a restart, must not make a second finding."""
        periods = self._counted.setdefault(fault.suspect, deque(maxlen=MOST_FAULTS))
        periods.append((fault.onset, fault.ended_at or fault.last_failure))
        if len(self._counted) > _MOST_RISES:
            del self._counted[next(iter(self._counted))]

    def _was_counted(self, trial: Trial, outcomes: dict[Suspect, bool]) -> bool:
        return any(
            start <= trial.at <= end
            for suspect, failed in outcomes.items()
            if failed or suspect.kind == NODE or suspect in self._faults
            for start, end in self._counted.get(suspect, ())
        )


def _explains(suspect: Suspect, outcomes: dict[Suspect, bool]) -> bool:
    """All of a bad node's runs are set aside, but only the failures of a bad tool or provider."""
    return suspect in outcomes and (outcomes[suspect] or suspect.kind == NODE)


def _explained(trial: Trial, faults: list[Suspect]) -> bool:
    outcomes = trial.outcomes() if faults else {}
    return any(_explains(suspect, outcomes) for suspect in faults)
