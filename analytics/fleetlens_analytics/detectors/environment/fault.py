"""One fault, from its first evidence to its end. Its finding holds all that a restart needs."""

from collections.abc import Sequence
from datetime import datetime
from typing import Self

import msgspec

from fleetlens_analytics.detectors.environment.blame import ENVIRONMENT_FAILURE_RATE
from fleetlens_analytics.detectors.environment.rates import MILD, log_ratio, raised
from fleetlens_analytics.detectors.environment.trials import AGENT, NODE, Suspect, Trial, dependency
from fleetlens_core.clock import MINUTE, from_datetime, rfc3339, to_datetime
from fleetlens_core.model.finding import Finding, FindingStatus, finding_id
from fleetlens_core.model.kinds import Kind

ACCEPTED = "accepted"

_EXAMPLES = 5
_MOST_NAMES = 20
_RECOVERY_EVIDENCE = 8.0  # nats; about 20 clean runs after a total outage
_RECOVERY_LASTS = 5 * MINUTE  # in a busy fleet, that evidence fits between two bursts of one fault
_STILL_BAD = 1 / 3  # of the fault's rate; an improvement to this is no recovery
_UNUSED_FOR = 30 * MINUTE
_MISSED_TURNS = 20  # runs that would have reached the suspect, had it still been in use
_NEWS_EVERY = 5 * MINUTE
_NEWS_GROWTH = 1.25


class _Evidence(msgspec.Struct, kw_only=True):
    expected: float
    """A high estimate of the usual rate."""
    runs: int = 0
    failures: int = 0
    agent_runs: int = 0
    """All runs of the agents, whether or not they reached the suspect. The counts end at `as_of`."""
    agents: list[str] = []
    errors: dict[str, int] = {}
    as_of: str = ""
    """The end of the latest failed run."""
    resolution: str | None = None
    ended_at: str | None = None
    heuristic: bool = True


class Fault:
    def __init__(self, finding: Finding) -> None:
        self.suspect = Suspect(*next(iter(finding.cohort.items())))
        self.id = finding.id
        self.onset = finding.onset or 0
        self._finding = finding
        self._facts = facts = msgspec.convert(finding.evidence, _Evidence)
        self.last_failure = self._last_use = self._told_at = _instant(facts.as_of)
        self.ended_at = _instant(facts.ended_at) if facts.ended_at else None
        self._told = facts.failures, facts.resolution, facts.ended_at
        self._clean_runs = self._agent_runs = self._runs_elsewhere = self._recovering_since = 0
        self._recovery = 0.0

    @classmethod
    def of(cls, suspect: Suspect, trials: Sequence[Trial], usual: float, fleet_runs: int, at: int) -> Self:
        """`trials` are the runs of the involved agents since the rise began, in order."""
        outcomes = [(trial, trial.outcomes().get(suspect)) for trial in trials]
        first = next(place for place, (_, failed) in enumerate(outcomes) if failed)
        onset = trials[first].at
        reached = sum(failed is not None for _, failed in outcomes)
        healthy = [(failed is not None, trial) for trial, failed in outcomes if not trial.blame.blow]
        fault = cls(
            Finding(
                id=finding_id(Kind.ENVIRONMENT_FAULT, *suspect, onset),
                kind=Kind.ENVIRONMENT_FAULT,
                summary="",
                detected_at=at,
                evidence={"expected": round(usual, 4), "as_of": rfc3339(onset)},
                onset=onset,
                dimensions=trials[first].shown,
                cohort={suspect.kind: suspect.name},
                metric=ENVIRONMENT_FAILURE_RATE,
                session_share=round(reached / fleet_runs, 4),
                controls=[trial.trace_id for _, trial in sorted(healthy, key=lambda h: h[0])[:_EXAMPLES]],
            )
        )
        for trial, failed in outcomes[first:]:
            fault._count(trial, failed)
        return fault

    @property
    def accepted(self) -> bool:
        return self._facts.resolution == ACCEPTED

    @property
    def rate(self) -> float:
        return self._facts.failures / self._facts.runs

    @property
    def agents(self) -> list[str]:
        return self._facts.agents

    def accept(self) -> None:
        self._facts.resolution = ACCEPTED

    def add(self, trial: Trial, failed: bool | None) -> None:
        """`failed` is None for a run that did not reach the suspect.

        Only the agents that it has failed can show a recovery: others may never touch what is broken.
        """
        if not failed and trial.agent not in self.agents:
            return
        if trial.at < self.onset or (failed is None and trial.at <= self.last_failure):
            return
        self._count(trial, failed)
        if failed is None:
            self._runs_elsewhere += 1
            missed = self._runs_elsewhere * self._facts.runs / self._facts.agent_runs
            if missed >= _MISSED_TURNS and trial.at - self._last_use >= _UNUSED_FOR:
                self.end("unused", trial.at)
        elif trial.at >= (self._recovering_since if self._recovery else self.last_failure):
            self._weigh_recovery(failed, trial.at)

    def end(self, resolution: str, at: int) -> None:
        self.ended_at = at
        self._facts.ended_at = rfc3339(at)
        self._facts.resolution = self._facts.resolution or resolution

    def news(self) -> Finding | None:
        """The finding, if it has changed enough to be worth writing again."""
        facts = self._facts
        failures, *standing = self._told
        stale = facts.failures > failures and self.last_failure - self._told_at >= _NEWS_EVERY
        grown = not self.accepted and (stale or facts.failures >= _NEWS_GROWTH * failures)
        if not grown and standing == [facts.resolution, facts.ended_at]:
            return None
        self._told, self._told_at = (facts.failures, facts.resolution, facts.ended_at), self.last_failure
        facts.as_of = rfc3339(self.last_failure + 999)  # rounded up to the microseconds that it holds
        return msgspec.structs.replace(
            self._finding,
            summary=self._summary(),
            evidence={"observed": round(self.rate, 4), **msgspec.to_builtins(facts)},
            status=FindingStatus.RESOLVED if facts.resolution else FindingStatus.ACTIVE,
            effect=round(max(self.rate - facts.expected, 0), 4),
        )

    def _count(self, trial: Trial, failed: bool | None) -> None:
        """Clean runs are counted once a failure follows them, so that a recovery does not thin the rate."""
        self._agent_runs += 1
        if failed is None:
            return
        self._last_use, self._runs_elsewhere = max(self._last_use, trial.at), 0
        blow = trial.blame.blow
        if not failed or blow is None:
            self._clean_runs += 1
            return
        facts, finding = self._facts, self._finding
        facts.runs += self._clean_runs + 1
        facts.agent_runs += self._agent_runs
        facts.failures += 1
        self._clean_runs = self._agent_runs = 0
        self.last_failure = max(self.last_failure, trial.at)
        blamed = dependency(blow)
        error = f"{blow.error} in {blamed.name}" if blamed and blamed != self.suspect else blow.error
        if error in facts.errors or len(facts.errors) < _MOST_NAMES:
            facts.errors = {**facts.errors, error: facts.errors.get(error, 0) + 1}
        if trial.agent not in facts.agents and len(facts.agents) < _MOST_NAMES:
            facts.agents = [*facts.agents, trial.agent]
        if len(finding.examples) < _EXAMPLES:
            finding.examples = [*finding.examples, trial.trace_id]
        finding.dimensions = dict(finding.dimensions.items() & trial.shown.items())

    def _weigh_recovery(self, failed: bool, at: int) -> None:
        """A CUSUM the other way: the usual rate against a fault that has merely eased."""
        usual = self._facts.expected
        if not self._recovery:
            self._recovering_since = at
        step = log_ratio(failed, usual, max(raised(usual, MILD), _STILL_BAD * self.rate))
        # Capped, so that the next burst undoes it at once.
        self._recovery = min(max(0, self._recovery + step), _RECOVERY_EVIDENCE)
        if self._recovery == _RECOVERY_EVIDENCE and at - self._recovering_since >= _RECOVERY_LASTS:
            self.end("recovered", at)

    def _summary(self) -> str:
        facts, (kind, name) = self._facts, self.suspect
        what = f"The environment of {name}" if kind == AGENT else f"{kind.capitalize()} {name}"
        whose = f" of {facts.agents[0]}" if len(facts.agents) == 1 and kind != AGENT else ""
        usual = "on other nodes" if kind == NODE else "as usual"
        return (
            f"{what} failed {facts.failures:,} of {facts.runs:,} runs{whose} ({self.rate:.0%}) since"
            f" {to_datetime(self.onset):%Y-%m-%d %H:%M} UTC, against at most {facts.expected:.0%} {usual}."
            f" The commonest error is {max(facts.errors, key=facts.errors.__getitem__)}. These runs count"
            " against no model or prompt. Telling the environment's failures from the model's is a heuristic."
        )


def _instant(text: str) -> int:
    return from_datetime(datetime.fromisoformat(text))
