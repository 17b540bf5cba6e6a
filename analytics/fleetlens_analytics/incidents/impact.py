"""Updates an incident's title, figures and severity from its findings.

Two of the figures need more than the findings. The share of affected sessions needs the number of all
sessions (`_RunCounter`). The test for a background rate needs the agent's past week (`_UsualRates`).
A background rate is a low, steady rate of bad runs. Its incident is shown, but nobody is alerted.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from functools import partial
from typing import NamedTuple

import scipy

from fleetlens_analytics.cohorts.score_units import score_unit
from fleetlens_analytics.incidents.findings import cause_of, earlier_cause_of
from fleetlens_analytics.incidents.kinds import title
from fleetlens_analytics.incidents.outbox import agents_needed_for_routing
from fleetlens_analytics.incidents.severity import choose_severity
from fleetlens_analytics.incidents.stages import WARNS_OF
from fleetlens_analytics.incidents.traffic import Traffic
from fleetlens_core.clock import DAY, HOUR, MINUTE, SECOND
from fleetlens_core.model.incident import IMPACT_WINDOW, MAX_EXAMPLES, Impact, Incident, Severity
from fleetlens_core.model.kinds import Kind
from fleetlens_core.queries import incident_findings, incidents
from fleetlens_core.queries.incident_findings import FindingTotals
from fleetlens_core.queries.summaries.incident_runs import Lookup, RunScope, count_recent
from fleetlens_core.queries.traffic import SLOT, runs_by_hour
from fleetlens_core.settings import Settings
from fleetlens_core.store import Store, in_chunks

_MAX_LISTED_AGENTS = 20

# A larger count is cached for longer: a count of 5,000 sessions is reused for 5 seconds. Even if 100 new
# sessions start every second, the cached count is then too low by only a tenth.
CACHE_TIME_PER_SESSION = SECOND // 1000
_MAX_CACHE_TIME = 2 * MINUTE

_BACKGROUND_HISTORY = 7 * DAY
_MIN_HOURS_WITH_FINDINGS = 3  # a single burst can touch two clock hours
_FEW_FINDINGS = 2  # this many in an hour is never a surge, however little traffic there is
_INCIDENTS_PER_QUERY = 100
# The test for a surge is repeated at every finding, so it needs a very small p-value. The thresholds for
# returning to the background are well below it, so that an incident does not flap between the two states.
_SURGE_RATIO, _SURGE_P_VALUE = 3, 1e-5
_RETURN_RATIO, _RETURN_P_VALUE = 2, 0.05


class _RunCount(NamedTuple):
    """All the runs and sessions, healthy or not, within `IMPACT_WINDOW` of an incident's latest finding."""

    runs: int
    sessions: int


class ImpactAssessor:
    def __init__(self, settings: Settings, store: Store, traffic: Traffic) -> None:
        self._settings = settings.alerts
        self._unit_of = partial(score_unit, settings=settings)
        self._traffic = traffic
        self._run_counter = _RunCounter(store)
        self._usual_rates = _UsualRates(store, settings.alerts.background_share)

    def update(self, changed: Sequence[tuple[Incident, FindingTotals]], now: int) -> None:
        """Update the incidents in place. Severity never falls, and it is final once an incident has ended."""
        for incident, totals in changed:
            self._apply_totals(incident, totals)
            if incident.ended_at is None:
                incident.last_seen = totals.last_seen
        ongoing = [(each, totals) for each, totals in changed if each.ended_at is None and totals.findings]
        were_background = {incident.id for incident, _ in ongoing if incident.background}
        for incident, totals in ongoing:
            if not incident.previous_id:
                incident.started_at = totals.onset
        self._compare_with_all_runs([(each, totals) for each, totals in ongoing if not each.standing], now)
        for incident, totals in ongoing:
            if incident.id in were_background and not incident.background:
                incident.started_at = totals.recent_onset  # report when the surge began
            severity, reasons = choose_severity(
                incident, totals, self._settings, self._unit_of(totals.metric)
            )
            if severity.rank >= incident.severity.rank:
                incident.severity, incident.reasons = severity, reasons
            else:
                incident.reasons = [*reasons, f"It stays {incident.severity} because it was worse earlier"]

    def _apply_totals(self, incident: Incident, totals: FindingTotals) -> None:
        if incident.agent_unknown:
            incident.environment = incident.environment or totals.environment
            incident.agent = totals.agents[0] if totals.agents else incident.agent
        agents = (
            sorted(self._traffic.agents_of(incident.service)) if incident.agent_unknown else totals.agents
        )
        incident.agents = self._agents_to_list(agents) or ([incident.agent] if incident.agent else [])
        # Rows from an earlier release have no kind, and a new warning must not replace their failure.
        if totals.kind and not ("" in totals.kinds and totals.kind in WARNS_OF):
            incident.kind = Kind(totals.kind)
        incident.kinds = sorted({incident.kind, *totals.kinds} - {""})
        incident.related_causes = sorted(cause_of(Kind(kind), name, {}) for kind, name in totals.related)
        incident.cohort, incident.metric = totals.cohort, totals.metric
        incident.owners, incident.known_owners = totals.owners, totals.known_owners
        incident.title, incident.summary = title(incident, totals, len(agents)), totals.summary
        incident.active, incident.accepted = bool(totals.active), bool(totals.accepted)
        incident.sure, incident.late = bool(totals.sure), bool(totals.late)
        incident.examples = [each for each in dict.fromkeys(totals.examples) if each][:MAX_EXAMPLES]
        incident.example_span_id = totals.span_id
        before = incident.impact
        incident.impact = Impact(
            findings=totals.findings,
            sessions=None if incident.standing else totals.sessions,
            wasted_usd=totals.wasted_usd,
            recent_sessions=before.recent_sessions,
            session_share=before.session_share if totals.session_share is None else totals.session_share,
            effect=totals.effect,
        )

    def _agents_to_list(self, agents: list[str]) -> list[str]:
        """Return the first few agents, and any others that affect the routing or the severity."""
        first, others = agents[:_MAX_LISTED_AGENTS], agents[_MAX_LISTED_AGENTS:]
        routed = agents_needed_for_routing(self._settings.destinations, others)
        with_criticality = [agent for agent in others if agent in self._settings.criticality]
        return list(dict.fromkeys([*first, *routed, *with_criticality]))

    def _compare_with_all_runs(self, changed: Sequence[tuple[Incident, FindingTotals]], now: int) -> None:
        self._usual_rates.load([incident for incident, _ in changed], now)
        to_count = [
            (each, totals) for each, totals in changed if not self._try_cached_count(each, totals, now)
        ]
        counts = self._run_counter.count(to_count, now)
        for incident, totals in to_count:
            self._apply_count(incident, totals, counts[incident.id], now)

    def _try_cached_count(self, incident: Incident, totals: FindingTotals, now: int) -> bool:
        """Apply a cached count, and return True if no fresh count is needed.

        A cached count may be too low, and a rise in severity cannot be undone. So a fresh count is needed
        whenever the cached one would raise the severity or change the background state.
        """
        was_background = incident.background
        if not (count := self._run_counter.cached(incident, totals, now)):
            return False
        self._apply_count(incident, totals, count, now)
        severity, _ = choose_severity(incident, totals, self._settings, None)
        return severity.rank <= incident.severity.rank and incident.background == was_background

    def _apply_count(self, incident: Incident, totals: FindingTotals, count: _RunCount, now: int) -> None:
        runs, sessions = count
        incident.impact.recent_sessions = totals.recent_sessions
        incident.impact.session_share = min(1.0, totals.recent_sessions / sessions) if sessions else None
        usual_rate = self._usual_rates.get(incident, now)
        costly = (totals.recent_usd or 0) >= self._settings.critical_usd
        incident.background = (
            usual_rate is not None
            and not costly
            and is_usual(totals.recent_runs, usual_rate * runs, was_usual=incident.severity is Severity.INFO)
        )


class _RunCounter:
    """Counts the runs that incidents could have affected. Large counts are slow, so they are cached."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._cache: dict[RunScope, tuple[range, _RunCount]] = {}
        """Each count, with the range of times for which it is valid."""

    def cached(self, incident: Incident, totals: FindingTotals, now: int) -> _RunCount | None:
        valid, count = self._cache.get(RunScope.of(incident), (range(0), None))
        return count if totals.last_detected_at in valid and now in valid else None

    def count(self, wanted: Sequence[tuple[Incident, FindingTotals]], now: int) -> dict[str, _RunCount]:
        lookups = {
            incident.id: Lookup(
                RunScope.of(incident),
                revised_since=max(totals.last_detected_at, now - HOUR) - IMPACT_WINDOW,
                at=totals.last_detected_at,
            )
            for incident, totals in wanted
        }
        counts = {key: _RunCount(*count) for key, count in count_recent(self._store, lookups).items()}
        self._cache = {scope: (valid, count) for scope, (valid, count) in self._cache.items() if now in valid}
        for key, lookup in lookups.items():
            cache_time = min(counts[key].sessions * CACHE_TIME_PER_SESSION, _MAX_CACHE_TIME)
            if cache_time >= SECOND:
                self._cache[lookup.scope] = range(lookup.at, now + cache_time), counts[key]
        return counts


def is_usual(findings: int, expected: float, *, was_usual: bool) -> bool:
    """Return True unless the count is both several times the expected count and unlikely by chance.

    The chance comes from a one-sided Poisson test, which assumes that bad runs are independent.
    """
    ratio, p_value = (_SURGE_RATIO, _SURGE_P_VALUE) if was_usual else (_RETURN_RATIO, _RETURN_P_VALUE)
    return (
        findings <= max(1, ratio * expected) or float(scipy.special.pdtrc(findings - 1, expected)) > p_value
    )


class _UsualRates:
    """Each problem's findings per run over the past week. `load` many incidents, then `get` each rate."""

    def __init__(self, store: Store, max_rate: float) -> None:
        self._store = store
        self._max_rate = max_rate
        self._rates: dict[tuple[str, ...], float | None] = {}
        self._cached_at = 0

    def load(self, wanted: Iterable[Incident], now: int) -> None:
        if now - self._cached_at >= IMPACT_WINDOW:
            self._rates, self._cached_at = {}, now
        missing = [each for each in wanted if _has_history(each, now) and _rate_key(each) not in self._rates]
        since, until = now - _BACKGROUND_HISTORY, (now - IMPACT_WINDOW) // SLOT * SLOT
        for chunk in in_chunks(missing, _INCIDENTS_PER_QUERY):
            findings = self._findings_by_hour(chunk, since, until)
            lasting = [each for each in chunk if len(findings[each.id]) >= _MIN_HOURS_WITH_FINDINGS]
            runs = runs_by_hour(self._store, _agent_environments(*lasting), since, until)
            for incident in chunk:
                own_runs = sum((runs[names] for names in _agent_environments(incident)), Counter[int]())
                self._rates[_rate_key(incident)] = self._rate(findings[incident.id], own_runs)

    def get(self, incident: Incident, now: int) -> float | None:
        """Return None if the problem has no background rate, because it is new or too frequent."""
        return self._rates[_rate_key(incident)] if _has_history(incident, now) else None

    def _findings_by_hour(
        self, wanted: Sequence[Incident], since: int, until: int
    ) -> dict[str, Counter[int]]:
        """Return, by incident id, the hourly findings of all occurrences of the incident's problem."""
        causes = {cause for incident in wanted for cause, _ in _causes_and_kinds(incident)}
        occurrences = incidents.occurrences_since(self._store, causes, _agent_environments(*wanted), since)
        counts: defaultdict[tuple[str, tuple[str, str], str], Counter[int]] = defaultdict(Counter)
        for key, kind, hour, count in incident_findings.counts_by_hour(
            self._store, occurrences, since, until
        ):
            counts[*occurrences[key], kind][hour] += count
        return {
            each.id: sum(
                (
                    counts[cause, names, kind]
                    for names in _agent_environments(each)
                    for cause, kind in _causes_and_kinds(each)
                ),
                Counter[int](),
            )
            for each in wanted
        }

    def _rate(self, findings: Counter[int], runs: Counter[int]) -> float | None:
        # Hours with a surge are left out. Otherwise each surge would make the next one look usual.
        hours = [(findings[hour], total) for hour, total in runs.items()]
        normal = [(bad, total) for bad, total in hours if bad <= max(_FEW_FINDINGS, self._max_rate * total)]
        if sum(bad > 0 for bad, _ in normal) < _MIN_HOURS_WITH_FINDINGS:
            return None
        rate: float = sum(bad for bad, _ in normal) / sum(total for _, total in normal)
        return rate if rate <= self._max_rate else None


def _causes_and_kinds(incident: Incident) -> set[tuple[str, str]]:
    """A warning and its failure share a cause, but each has its own usual rate. Old rows have no kind."""
    earlier = earlier_cause_of(incident.kind, incident.subject)
    return {(incident.cause, incident.kind), (earlier, incident.kind), (earlier, "")}


def _rate_key(incident: Incident) -> tuple[str, ...]:
    return incident.cause, incident.kind, incident.agent, incident.environment


def _agent_environments(*wanted: Incident) -> set[tuple[str, str]]:
    return {(agent, each.environment) for each in wanted for agent in (each.agent, *each.agents)}


def _has_history(incident: Incident, now: int) -> bool:
    return bool(incident.previous_id) or now - incident.opened_at >= (_MIN_HOURS_WITH_FINDINGS - 1) * HOUR
