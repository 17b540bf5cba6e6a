"""One fault in the environment, from its detection to its end. Its finding holds all its saved state."""

from collections.abc import Sequence
from datetime import datetime
from typing import Self

import msgspec

from fleetlens_analytics.detectors.environment.blame import ENVIRONMENT_FAILURE_RATE
from fleetlens_analytics.detectors.environment.rates import MILD, log_ratio, raised
from fleetlens_core.clock import MINUTE, from_datetime, rfc3339, to_datetime
from fleetlens_core.model.blame import AGENT, NODE, EnvironmentRun, Suspect
from fleetlens_core.model.finding import Finding, FindingStatus, finding_id
from fleetlens_core.model.kinds import Kind
from fleetlens_core.model.owners import together

ACCEPTED = "accepted"

_MAX_EXAMPLES = 5
_MAX_NAMES = 20
_RECOVERY_EVIDENCE = 8.0  # a log likelihood ratio; about 20 successful runs after a total outage
_MIN_RECOVERY_TIME = 5 * MINUTE  # a busy fleet can gather that evidence between two bursts of one fault
_STILL_BAD = 1 / 3  # a fall to this share of the fault's rate is not yet a recovery
# A fault ends as "unused" when no run has used its suspect for this long, and this many runs would have.
_UNUSED_FOR = 30 * MINUTE
_MISSED_RUNS = 20
# New failures are written after this long, or at once if their count has grown by this factor.
_UPDATE_EVERY = MINUTE
_UPDATE_AT_GROWTH = 1.25


class _Evidence(msgspec.Struct, kw_only=True):
    expected: float
    """A high estimate of the usual rate."""
    runs: int = 0
    failures: int = 0
    agent_runs: int = 0
    """All runs of `agents`, whether or not they used the suspect. Every count ends at `as_of`."""
    fleet_runs: int = 0
    agents: list[str] = []
    errors: dict[str, int] = {}
    as_of: str = ""
    """The end time of the latest failed run."""
    resolution: str | None = None
    ended_at: str | None = None
    heuristic: bool = True


class Fault:
    """Counts the runs that use one faulty suspect, and decides when the fault has ended."""

    def __init__(self, finding: Finding) -> None:
        self.suspect = Suspect(*next(iter(finding.cohort.items())))
        self.id = finding.id
        self.onset = finding.onset or 0
        self._finding = finding
        self._evidence = evidence = msgspec.convert(finding.evidence, _Evidence)
        self.last_failure = self._last_use = self._written_at = self._latest = _parse_time(evidence.as_of)
        self.ended_at = _parse_time(evidence.ended_at) if evidence.ended_at else None
        self._written = evidence.failures, evidence.resolution, evidence.ended_at
        self._clean_runs = self._agent_runs = self._runs_elsewhere = self._recovering_since = 0
        self._recovery = 0.0
        self._fleet_runs = 0
        self._count_fleet_from_share()

    @classmethod
    def from_runs(
        cls, suspect: Suspect, runs: Sequence[EnvironmentRun], usual: float, fleet_runs: int, at: int
    ) -> Self:
        """Start a fault. `runs` are the affected agents' runs since the rise began, by end time."""
        outcomes = [(run, run.outcomes().get(suspect)) for run in runs]
        first = next(place for place, (_, failed) in enumerate(outcomes) if failed)
        onset = runs[first].at
        used = sum(failed is not None for _, failed in outcomes)
        healthy = [(failed is not None, run) for run, failed in outcomes if not run.blame.blocked_by]
        fault = cls(
            Finding(
                id=finding_id(Kind.ENVIRONMENT_FAULT, *suspect, onset),
                kind=Kind.ENVIRONMENT_FAULT,
                summary="",
                detected_at=at,
                evidence={"expected": round(usual, 4), "as_of": rfc3339(onset)},
                onset=onset,
                dimensions=runs[first].failure_dimensions,
                owners=runs[first].owners,
                cohort={suspect.kind: suspect.name},
                metric=ENVIRONMENT_FAILURE_RATE,
                session_share=round(used / fleet_runs, 4),
                controls=[run.trace_id for _, run in sorted(healthy, key=lambda h: h[0])[:_MAX_EXAMPLES]],
            )
        )
        for run, failed in outcomes[first:]:
            fault._count(run, failed)
        fault._count_fleet_from_share()
        return fault

    @property
    def accepted(self) -> bool:
        return self._evidence.resolution == ACCEPTED

    @property
    def rate(self) -> float:
        return self._evidence.failures / self._evidence.runs

    @property
    def agents(self) -> list[str]:
        return self._evidence.agents

    def accept(self) -> None:
        self._evidence.resolution = ACCEPTED

    def add(self, run: EnvironmentRun, failed: bool | None) -> None:
        """Count a run, and end the fault if there is enough evidence.

        `failed` is None if the run did not use the suspect. Only agents that the fault has affected can show
        a recovery, because other agents may never use the broken part.
        """
        self._latest = max(self._latest, run.at)
        self._fleet_runs += run.at >= self.onset
        if not failed and run.agent not in self.agents:
            return
        if run.at < self.onset or (failed is None and run.at <= self.last_failure):
            return
        self._count(run, failed)
        if failed is None:
            self._runs_elsewhere += 1
            missed = self._runs_elsewhere * self._evidence.runs / self._evidence.agent_runs
            if missed >= _MISSED_RUNS and run.at - self._last_use >= _UNUSED_FOR:
                self.end("unused", run.at)
        elif run.at >= (self._recovering_since if self._recovery else self.last_failure):
            self._test_recovery(failed, run.at)

    def end(self, resolution: str, at: int) -> None:
        self.ended_at = at
        self._evidence.ended_at = rfc3339(at)
        self._evidence.resolution = self._evidence.resolution or resolution

    def changed_finding(self) -> Finding | None:
        """Return the finding if it has changed enough to be written again."""
        evidence = self._evidence
        failures, *ending = self._written
        stale = evidence.failures > failures and self._latest - self._written_at >= _UPDATE_EVERY
        grown = not self.accepted and (stale or evidence.failures >= _UPDATE_AT_GROWTH * failures)
        if not grown and ending == [evidence.resolution, evidence.ended_at]:
            return None
        self._written, self._written_at = (
            (evidence.failures, evidence.resolution, evidence.ended_at),
            max(self._latest, self.last_failure),
        )
        # round up, because the text holds only microseconds
        evidence.as_of = rfc3339(self.last_failure + 999)
        return msgspec.structs.replace(
            self._finding,
            summary=self._describe(),
            evidence={"observed": round(self.rate, 4), **msgspec.to_builtins(evidence)},
            status=FindingStatus.RESOLVED if evidence.resolution else FindingStatus.ACTIVE,
            effect=round(max(self.rate - evidence.expected, 0), 4),
            session_share=round(evidence.runs / max(evidence.fleet_runs, evidence.runs), 4),
        )

    def _count_fleet_from_share(self) -> None:
        """A new finding, or one from an earlier release, has only the share of the fleet's runs."""
        evidence, share = self._evidence, self._finding.session_share
        if share and not evidence.fleet_runs:
            evidence.fleet_runs = round(evidence.runs / share)

    def _count(self, run: EnvironmentRun, failed: bool | None) -> None:
        """Successful runs are added only when a failure follows, so a recovery does not lower the rate."""
        self._agent_runs += 1
        if failed is None:
            return
        self._finding.owners = together(self._finding.owners, run.owners)
        self._last_use, self._runs_elsewhere = max(self._last_use, run.at), 0
        blocked_by = run.blame.blocked_by
        if not failed or blocked_by is None:
            self._clean_runs += 1
            return
        evidence, finding = self._evidence, self._finding
        evidence.runs += self._clean_runs + 1
        evidence.agent_runs += self._agent_runs
        evidence.fleet_runs += self._fleet_runs
        evidence.failures += 1
        self._clean_runs = self._agent_runs = self._fleet_runs = 0
        self.last_failure = max(self.last_failure, run.at)
        blamed = blocked_by.suspect()
        error = (
            f"{blocked_by.error} in {blamed.name}" if blamed and blamed != self.suspect else blocked_by.error
        )
        if error in evidence.errors or len(evidence.errors) < _MAX_NAMES:
            evidence.errors = {**evidence.errors, error: evidence.errors.get(error, 0) + 1}
        if run.agent not in evidence.agents and len(evidence.agents) < _MAX_NAMES:
            evidence.agents = [*evidence.agents, run.agent]
        finding.examples = [*finding.examples, run.trace_id][-_MAX_EXAMPLES:]
        finding.dimensions = dict(finding.dimensions.items() & run.failure_dimensions.items())

    def _test_recovery(self, failed: bool, at: int) -> None:
        """Run a CUSUM in the other direction: the usual rate against a fault that has only become milder."""
        usual = self._evidence.expected
        if not self._recovery:
            self._recovering_since = at
        gain = log_ratio(failed, usual, max(raised(usual, MILD), _STILL_BAD * self.rate))
        # The sum is capped, so that the next burst of failures resets it quickly.
        self._recovery = min(max(0, self._recovery + gain), _RECOVERY_EVIDENCE)
        if self._recovery == _RECOVERY_EVIDENCE and at - self._recovering_since >= _MIN_RECOVERY_TIME:
            self.end("recovered", at)

    def _describe(self) -> str:
        evidence, (kind, name) = self._evidence, self.suspect
        what = f"The environment of {name}" if kind == AGENT else f"{kind.capitalize()} {name}"
        whose = f" of {evidence.agents[0]}" if len(evidence.agents) == 1 and kind != AGENT else ""
        usual = "on other nodes" if kind == NODE else "normally"
        return (
            f"{what} failed {evidence.failures:,} of {evidence.runs:,} runs{whose} ({self.rate:.0%}) since"
            f" {to_datetime(self.onset):%Y-%m-%d %H:%M} UTC,"
            f" compared with at most {evidence.expected:.0%} {usual}."
            f" The most common error is {max(evidence.errors, key=evidence.errors.__getitem__)}."
            " These runs are not counted against any model or prompt."
            " Blaming the environment rather than the model is a heuristic."
        )


def fault_headline(finding: Finding) -> str:
    """Return a line such as "Node n3 failed 33 of 35 runs", or "" if the finding has no counts."""
    failures, runs = finding.evidence.get("failures"), finding.cohort_runs
    if not failures:
        return ""
    kind, name = next(iter(finding.cohort.items()))
    what = "The environment" if kind == AGENT else f"{kind.capitalize()} {name}"
    return f"{what} failed {failures:,} of {runs:,} runs"


def _parse_time(text: str) -> int:
    return from_datetime(datetime.fromisoformat(text))
