"""Brings an incident's figures, wording and severity up to date with its findings."""

from collections.abc import Sequence

from fleetlens_analytics.incidents.background import Backgrounds, is_usual
from fleetlens_analytics.incidents.claims import MOST_EXAMPLES
from fleetlens_analytics.incidents.exposure import Exposure, Exposures
from fleetlens_analytics.incidents.kinds import title
from fleetlens_analytics.incidents.members import Tally
from fleetlens_analytics.incidents.routing import routed_agents
from fleetlens_analytics.incidents.severity import grade
from fleetlens_analytics.incidents.traffic import Traffic
from fleetlens_core.model.incident import Impact, Incident, Severity
from fleetlens_core.settings.alerts import AlertSettings
from fleetlens_core.store import Store

_MOST_AGENTS = 20


class Rater:
    def __init__(self, settings: AlertSettings, store: Store, traffic: Traffic) -> None:
        self._settings = settings
        self._exposures = Exposures(store)
        self._traffic = traffic
        self._backgrounds = Backgrounds(store, settings.background_share)

    def rate(self, tallied: Sequence[tuple[Incident, Tally]], now: int) -> None:
        """An incident that has ended keeps its severity; only its counts follow late evidence."""
        for incident, tally in tallied:
            self._describe(incident, tally)
            if incident.ended_at is None:
                incident.last_seen = tally.last_seen
        going_on = [(each, tally) for each, tally in tallied if each.ended_at is None and tally.findings]
        backgrounds = {incident.id for incident, _ in going_on if incident.background}
        for incident, tally in going_on:
            if not incident.previous_id:
                incident.started_at = tally.onset
        self._measure([(each, tally) for each, tally in going_on if not each.standing], now)
        for incident, tally in going_on:
            if incident.id in backgrounds and not incident.background:
                incident.started_at = tally.recent_onset  # a surge dates from its own start
            severity, reasons = grade(incident, tally, self._settings)
            if severity.rank >= incident.severity.rank:
                incident.severity, incident.reasons = severity, reasons

    def _describe(self, incident: Incident, tally: Tally) -> None:
        if incident.provisional:
            incident.environment = incident.environment or tally.environment
            incident.agent = tally.agents[0] if tally.agents else incident.agent
        agents = sorted(self._traffic.agents_of(incident.service)) if incident.provisional else tally.agents
        incident.agents = self._listed(agents) or ([incident.agent] if incident.agent else [])
        incident.cohort, incident.metric = tally.cohort, tally.metric
        incident.accepted = bool(tally.accepted)
        incident.title, incident.summary = title(incident, len(agents)), tally.summary
        incident.active, incident.sure, incident.late = bool(tally.active), bool(tally.sure), bool(tally.late)
        incident.examples = [each for each in dict.fromkeys(tally.examples) if each][:MOST_EXAMPLES]
        incident.example_span_id = tally.span_id
        before = incident.impact
        incident.impact = Impact(
            findings=tally.findings,
            sessions=None if incident.standing else tally.sessions,
            wasted_usd=tally.wasted_usd,
            recent_sessions=before.recent_sessions,
            session_share=before.session_share if tally.session_share is None else tally.session_share,
            effect=tally.effect,
        )

    def _listed(self, agents: list[str]) -> list[str]:
        """Return the first few agents, and any later ones that decide the routing or the severity."""
        first, later = agents[:_MOST_AGENTS], agents[_MOST_AGENTS:]
        rated = [agent for agent in later if agent in self._settings.criticality]
        return list(dict.fromkeys([*first, *routed_agents(self._settings.destinations, later), *rated]))

    def _measure(self, tallied: Sequence[tuple[Incident, Tally]], now: int) -> None:
        self._backgrounds.measure([incident for incident, _ in tallied], now)
        uncounted = [each for each in tallied if not self._use_earlier_count(*each, now)]
        counts = self._exposures.count([(incident, tally.last_at) for incident, tally in uncounted], now)
        for incident, tally in uncounted:
            self._compare(incident, tally, counts[incident.id], now)

    def _use_earlier_count(self, incident: Incident, tally: Tally, now: int) -> bool:
        """Return True if that count is enough. Severity never falls, so only a fresh count may raise it."""
        was_background = incident.background
        if not (exposure := self._exposures.standing(incident, tally.last_at, now)):
            return False
        self._compare(incident, tally, exposure, now)
        severity, _ = grade(incident, tally, self._settings)
        return severity.rank <= incident.severity.rank and incident.background == was_background

    def _compare(self, incident: Incident, tally: Tally, exposure: Exposure, now: int) -> None:
        runs, sessions = exposure
        incident.impact.recent_sessions = tally.recent_sessions
        incident.impact.session_share = min(1.0, tally.recent_sessions / sessions) if sessions else None
        usual = self._backgrounds.usual_share(incident, now)
        costly = (tally.recent_usd or 0) >= self._settings.critical_usd
        incident.background = (
            usual is not None
            and not costly
            and is_usual(tally.recent_runs, usual * runs, was_usual=incident.severity is Severity.INFO)
        )
