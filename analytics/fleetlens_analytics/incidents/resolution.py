"""Decides when an incident is over, and why.

A lack of new findings is not enough to call an incident recovered, because the agent may have stopped sending
spans. A healthy run has to be seen too. Without one, the incident eventually ends as `lapsed`.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence

from fleetlens_analytics.incidents.traffic_stops import TrafficStops
from fleetlens_core.clock import DAY, MINUTE, nanoseconds
from fleetlens_core.model.incident import IMPACT_WINDOW, Incident, IncidentStatus, Resolution, Severity
from fleetlens_core.model.kinds import Kind
from fleetlens_core.queries.summaries.incident_runs import (
    Lookup,
    RunScope,
    with_all_runs_complete,
    with_healthy_run,
)
from fleetlens_core.settings.alerts import AlertSettings
from fleetlens_core.store import Store

# When every finding is resolved or withdrawn, wait this long in case one becomes active again.
_WAIT_FOR_REACTIVATION = 5 * MINUTE
_MAX_DOUBLINGS = 4
# Findings at an agent's usual (background) rate never stop, so their incident is ended after a day and a new
# one opens. This also bounds the number of findings to recount.
_BACKGROUND_INCIDENT_LASTS = DAY
# Longer than the pause between nightly jobs, so that the next night's runs show whether the problem is gone.
_LAPSE_AFTER = 2 * DAY


def relapse_factor(incident: Incident) -> int:
    """Return the multiplier for the wait before resolving. It doubles with each relapse, to stop flapping."""
    return 1 << min(incident.relapses, _MAX_DOUBLINGS)


def mark_resolved(incident: Incident, resolution: Resolution, now: int) -> None:
    incident.status, incident.resolution, incident.ended_at = IncidentStatus.RESOLVED, resolution, now


class Resolver:
    def __init__(self, settings: AlertSettings, store: Store, stops: TrafficStops) -> None:
        self._resolve_after = nanoseconds(settings.resolve_after)
        self._store = store
        self._stops = stops

    def earliest_end(self, incident: Incident) -> int | None:
        """Return when the incident may end if no finding arrives. None while a standing finding is active."""
        if incident.standing or not incident.impact.findings:
            wait = min(_WAIT_FOR_REACTIVATION, self._resolve_after) * relapse_factor(incident)
            return None if incident.active else incident.last_seen + wait
        if incident.background:
            # An incident above `info` was sent as an alert. End it now, so that the alert is resolved.
            only_shown = incident.severity is Severity.INFO
            return incident.opened_at + _BACKGROUND_INCIDENT_LASTS if only_shown else incident.last_seen
        return incident.last_seen + self._resolve_after * relapse_factor(incident)

    def lapses_at(self, incident: Incident) -> int:
        return incident.last_seen + _LAPSE_AFTER

    def resolve(self, incidents: Sequence[Incident], now: int) -> None:
        """Resolve those of the incidents that are over. Each must have reached its `earliest_end`."""
        quiet = []
        for incident in incidents:
            if not incident.impact.findings:
                mark_resolved(incident, Resolution.WITHDRAWN, now)
            elif incident.background:
                mark_resolved(incident, Resolution.BACKGROUND, now)
            elif incident.accepted:
                mark_resolved(incident, Resolution.ACCEPTED, now)
            else:
                quiet.append(incident)

        self._stops.preload(quiet)
        quiet = [each for each in quiet if not self._stops.traffic_is_missing(each, now)]
        healthy = self._passing(
            with_healthy_run, ((each, each.last_seen) for each in quiet if not each.standing)
        )
        for incident in quiet:
            if incident.standing or incident.id in healthy:
                mark_resolved(incident, Resolution.RECOVERED, now)
            elif now >= self.lapses_at(incident):
                mark_resolved(incident, Resolution.LAPSED, now)

        # After a one-off burst of runs there may never be a healthy run. Stop waiting once the burst is over.
        bursts = [each for each in quiet if each.ended_at is None and self._stops.was_a_burst(each)]
        done = self._passing(
            with_all_runs_complete, ((each, each.opened_at - IMPACT_WINDOW) for each in bursts)
        )
        for incident in bursts:
            if incident.id in done:
                mark_resolved(incident, Resolution.LAPSED, now)

    def _passing(
        self,
        check: Callable[[Store, Kind, Mapping[str, Lookup]], set[str]],
        incidents: Iterable[tuple[Incident, int]],
    ) -> set[str]:
        """Return the ids of the incidents whose runs, since the time given with each, pass the check."""
        by_kind: defaultdict[Kind, dict[str, Lookup]] = defaultdict(dict)
        for incident, since in incidents:
            by_kind[incident.kind][incident.id] = Lookup(RunScope.of(incident), revised_since=since, at=since)
        return {key for kind, lookups in by_kind.items() for key in check(self._store, kind, lookups)}
