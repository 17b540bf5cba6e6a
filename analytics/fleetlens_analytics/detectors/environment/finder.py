"""Finds the node, tool, provider or agent whose runs the environment has started to fail more often.

Each suspect has a test for a rise in its failure rate. A bad node also raises the failure rates of the tools
and providers that its runs use, so when any test raises an alarm, `_choose_culprit` decides which suspect to
report. The result depends only on the order and the times of the runs, never on a clock or the store.
"""

import math
from collections import Counter, OrderedDict, deque
from collections.abc import Iterable, Sequence

from fleetlens_analytics.detectors.environment.fault import Fault
from fleetlens_analytics.detectors.environment.rates import AgentHistory, RiseTest
from fleetlens_analytics.statistics.sequential import bernoulli_divergence
from fleetlens_core.model.blame import AGENT, NODE, EnvironmentRun, Suspect
from fleetlens_core.model.finding import Finding

MAX_FAULTS = 200

# The n-th test must reach log(_FALSE_ALARM_ODDS * n). The probabilities of a false alarm in the first n tests
# then add up to about log(n) / _FALSE_ALARM_ODDS.
_FALSE_ALARM_ODDS = 500
_INITIAL_TEST_COUNT = 1000
_OVERDUE = 3  # at this multiple of the threshold, stop waiting for runs on other nodes to compare with
_MAX_ACCEPTED_RATE = 0.9
_MAX_AGENTS = 300
_MAX_SUSPECTS = 10_000
_MAX_SEEN_RUNS = 100_000

_DOMINANT_SHARE = 0.7  # a tool or provider is blamed only if it gave this share of the errors
_AFFECTED_SHARE = 0.2  # an agent is affected if it has this share of the worst-hit agent's failures
# Levels of evidence that one node fails more than the others. They are log likelihood ratios, corrected for
# having picked the worst node.
_STRONG, _MODERATE, _WEAK = 6, 3, 1


class FaultFinder:
    """Takes closed runs in order of end time, and opens and closes faults. Its memory use is bounded."""

    def __init__(self, findings: Iterable[Finding] = ()) -> None:
        """`findings` are those that the finder made before a restart, oldest first."""
        self._histories: OrderedDict[str, AgentHistory] = OrderedDict()
        self._rises: dict[Suspect, RiseTest] = {}
        self._seen: OrderedDict[str, bool] = OrderedDict()
        self._tests = _INITIAL_TEST_COUNT
        self._faults: dict[Suspect, Fault] = {}
        self._ended: list[Fault] = []
        self._fault_periods: dict[Suspect, deque[tuple[int, int]]] = {}
        for fault in map(Fault, findings):
            self._remember_period(fault)
            if fault.ended_at is None:
                self._faults[fault.suspect] = fault

    def active_faults(self) -> dict[str, Fault]:
        """Return the faults that have not ended and have not been accepted, by finding id."""
        return {fault.id: fault for fault in self._faults.values() if not fault.accepted}

    def observe(self, runs: Iterable[EnvironmentRun]) -> None:
        for run in runs:
            if self._is_new(run):
                self._observe(run)

    def changed_findings(self) -> list[Finding]:
        """Return the findings that need to be written. Each change is returned only once."""
        faults, self._ended = [*self._ended, *self._faults.values()], []
        return [finding for fault in faults if (finding := fault.changed_finding())]

    def _is_new(self, run: EnvironmentRun) -> bool:
        """A run counts once, and once more if a late span or score shows that the environment failed it."""
        blocked, before = run.blame.blocked_by is not None, self._seen.get(run.trace_id)
        if before is not None and before >= blocked:
            return False
        self._seen[run.trace_id] = blocked
        if len(self._seen) > _MAX_SEEN_RUNS:
            self._seen.popitem(last=False)
        return True

    def _observe(self, run: EnvironmentRun) -> None:
        outcomes = run.outcomes()
        if self._fault_periods and self._was_counted(run, outcomes):
            return
        known_faults = [self._faults[suspect] for suspect in outcomes if suspect in self._faults]
        for fault in list(self._faults.values()):
            fault.add(run, outcomes.get(fault.suspect))
            if fault.ended_at is not None:
                self._close_fault(fault)
        history = self._history_of(run.agent)
        if run.blame.blocked_by and history.is_retry(run):
            return
        history.recent.append(run)
        for fault in known_faults:
            if fault.accepted and run.agent in fault.agents:
                self._test(fault.suspect, run, outcomes[fault.suspect], min(fault.rate, _MAX_ACCEPTED_RATE))
        # A run that a known fault explains is not evidence against other suspects, and is left out of the
        # usual rates.
        if any(_explains(fault.suspect, outcomes) for fault in known_faults):
            return
        for suspect, failed in outcomes.items():
            needs_test = (failed or suspect in self._rises) and suspect not in self._faults
            if needs_test and self._test(suspect, run, failed, history.usual_rate(suspect)):
                return
        self._tests += 2 * len(outcomes)
        history.add(outcomes)

    def _history_of(self, agent: str) -> AgentHistory:
        if agent not in self._histories:
            self._histories[agent] = AgentHistory(agent)
            if len(self._histories) > _MAX_AGENTS:
                self._histories.popitem(last=False)
        self._histories.move_to_end(agent)
        return self._histories[agent]

    def _test(self, suspect: Suspect, run: EnvironmentRun, failed: bool, usual: float) -> bool:
        """Add the run to the suspect's test. Return True if that opened a fault."""
        rise = self._rises.pop(suspect, None) or RiseTest()
        if suspect.kind != NODE:
            usual = rise.usual.setdefault(run.agent, usual)
        rise.add(failed, usual, run.at)
        threshold = math.log(_FALSE_ALARM_ODDS * self._tests)
        overdue = rise.evidence >= _OVERDUE * threshold
        if failed and rise.evidence >= threshold and self._open_fault(suspect, rise, run, overdue):
            return True
        if rise.evidence and not overdue:
            self._rises[suspect] = rise
            if len(self._rises) > _MAX_SUSPECTS:
                del self._rises[next(iter(self._rises))]
        return False

    def _open_fault(self, alarmed: Suspect, rise: RiseTest, last: EnvironmentRun, overdue: bool) -> bool:
        """Choose the culprit for an alarm and open its fault. Return False if there is no culprit yet."""
        others = [suspect for suspect in self._faults if suspect != alarmed]
        period = [t for history in self._histories.values() for t in history.recent if t.at >= rise.onset]
        runs = _runs_of_affected_agents(alarmed, [run for run in period if not _explained(run, others)])
        runs.sort(key=lambda run: run.at)
        nodes = {each.node for agent in {run.agent for run in runs} for each in self._histories[agent].recent}
        culprit = _choose_culprit(alarmed, runs, several_nodes=len(nodes) > 1, overdue=overdue)
        if culprit is None or len(self._faults) >= MAX_FAULTS:
            return False
        failures = [run for run in runs if run.outcomes().get(culprit)]
        agent = failures[-1].agent
        usual = self._rises.get(culprit, rise if culprit == alarmed else RiseTest()).usual.get(agent)
        if worsened := self._faults.get(culprit):
            worsened.end("worsened", failures[0].at - 1)
            self._close_fault(worsened)
        usual = usual or self._histories[agent].usual_rate(culprit)
        self._faults[culprit] = Fault.from_runs(culprit, runs, usual, len(period), last.at)
        for failure in failures:
            for suspect, failed in failure.outcomes().items():
                if failed:
                    self._rises.pop(suspect, None)
        return True

    def _close_fault(self, fault: Fault) -> None:
        self._ended.append(self._faults.pop(fault.suspect))
        self._remember_period(fault)

    def _remember_period(self, fault: Fault) -> None:
        """Runs from this period that arrive late, or again after a restart, must not open a second fault."""
        periods = self._fault_periods.setdefault(fault.suspect, deque(maxlen=MAX_FAULTS))
        periods.append((fault.onset, fault.ended_at or fault.last_failure))
        if len(self._fault_periods) > _MAX_SUSPECTS:
            del self._fault_periods[next(iter(self._fault_periods))]

    def _was_counted(self, run: EnvironmentRun, outcomes: dict[Suspect, bool]) -> bool:
        return any(
            start <= run.at <= end
            for suspect, failed in outcomes.items()
            if failed or suspect.kind == NODE or suspect in self._faults
            for start, end in self._fault_periods.get(suspect, ())
        )


def _explains(suspect: Suspect, outcomes: dict[Suspect, bool]) -> bool:
    """A bad node explains all of its runs. A bad tool or provider explains only the runs that it failed."""
    return suspect in outcomes and (outcomes[suspect] or suspect.kind == NODE)


def _explained(run: EnvironmentRun, faults: list[Suspect]) -> bool:
    outcomes = run.outcomes() if faults else {}
    return any(_explains(suspect, outcomes) for suspect in faults)


def _runs_of_affected_agents(suspect: Suspect, runs: Sequence[EnvironmentRun]) -> list[EnvironmentRun]:
    """Leave out the agents that the suspect rarely fails. Their healthy runs say nothing about the fault."""
    hit = Counter(run.agent for run in runs if run.blame.blocked_by and run.outcomes().get(suspect))
    least = _AFFECTED_SHARE * max(hit.values(), default=1)
    return [run for run in runs if hit[run.agent] >= least]


def _choose_culprit(
    alarmed: Suspect, runs: Sequence[EnvironmentRun], *, several_nodes: bool, overdue: bool
) -> Suspect | None:
    """Return the suspect to report, or None to wait for more runs or for another suspect's alarm.

    `runs` are the affected agents' runs since the rise began.
    """
    errors = [run.blame.blocked_by for run in runs if run.blame.blocked_by and run.outcomes().get(alarmed)]
    if not errors:
        return None
    [(blamed, count)] = Counter(error.suspect() for error in errors).most_common(1)
    if blamed and count >= _DOMINANT_SHARE * len(errors):
        runs = [run for run in runs if blamed in run.outcomes()]
    else:
        blamed = None
    node, evidence = _worst_node(runs)
    if evidence >= (_MODERATE if overdue and alarmed.kind != NODE else _STRONG):
        return Suspect(NODE, node)
    if alarmed.kind == NODE:
        return None
    spread = evidence < _WEAK and len({run.node for run in runs if run.blame.blocked_by}) > 1
    if several_nodes and not spread and not overdue:
        return None
    # When a tool or provider fails, its agent's alarm can come first, because it also counts background
    # failures.
    if alarmed.kind == AGENT and not blamed and not overdue:
        return None
    return blamed or alarmed


def _worst_node(runs: Sequence[EnvironmentRun]) -> tuple[str, float]:
    """Return the node that fails most, and the log likelihood ratio that it has its own failure rate."""
    runs_by_node = Counter(run.node for run in runs if run.node)
    failures = Counter(run.node for run in runs if run.node and run.blame.blocked_by)
    total, failed = runs_by_node.total(), failures.total()
    worst, most = "", 0.0
    for node, own_failures in failures.items():
        own, rest = runs_by_node[node], total - runs_by_node[node]
        if rest and own_failures / own > failed / total:
            evidence = float(
                own * bernoulli_divergence(own_failures / own, failed / total)
                + rest * bernoulli_divergence((failed - own_failures) / rest, failed / total)
            )
            evidence -= math.log(len(runs_by_node))  # the more nodes, the likelier that one looks bad by luck
            worst, most = max((worst, most), (node, evidence), key=lambda pair: pair[1])
    return worst, most
