"""The job that asks the sampler to keep an incident's bad runs, for its regression set."""

import logging

from fleetlens_analytics.explanations.problem import runs_of
from fleetlens_core.clock import MINUTE, nanoseconds
from fleetlens_core.model.incident import Incident
from fleetlens_core.model.verdict import Pin, Reason
from fleetlens_core.queries import incidents
from fleetlens_core.queries.incidents import IncidentFilter
from fleetlens_core.queries.pins import pins_of_traces, publish_pins
from fleetlens_core.queries.summaries.bad_runs import list_bad_runs
from fleetlens_core.settings import Settings
from fleetlens_core.store import Store
from fleetlens_core.store.errors import StoreError

_LOG = logging.getLogger(__name__)

_MAX_INCIDENTS = 200
_INCIDENTS_PER_TICK = 10
_MIN_WAIT, _MAX_WAIT = 2 * MINUTE, 30 * MINUTE  # between looks at one incident; older incidents get fewer


class BadRunKeeper:
    """Reads the incidents about a cohort's metric, and their runs. Writes pins for the first bad runs.

    A run with a finding, an error or a failing score is kept anyway. One with only a symptom, a lower score
    or a high cost is not. The runs are chosen by their time of arrival, never by their verdict, so weights
    stay unbiased, and a restart chooses the same runs. In memory it holds when each incident is next due.
    """

    name = "bad_run_keeper"
    interval = 60.0

    def __init__(self, settings: Settings, store: Store) -> None:
        self._settings = settings
        self._store = store
        self._due: dict[str, int | None] = {}
        """None for an incident that needs no more runs."""

    def tick(self) -> bool:
        if not self._settings.sampling.runs_per_incident:
            return False
        now = self._store.clock.now()
        recent = IncidentFilter(since=max(now - 2 * _MAX_WAIT, 0))
        found = incidents.matching(self._store, recent, {}, limit=_MAX_INCIDENTS)
        self._due = {each.id: self._due.get(each.id, now) for each in found if each.standing and each.metric}
        due = [each for each in found if (at := self._due.get(each.id)) is not None and at <= now]
        for incident in due[:_INCIDENTS_PER_TICK]:
            self._due[incident.id] = now + min(max((now - incident.opened_at) // 4, _MIN_WAIT), _MAX_WAIT)
            try:
                if self._keep_bad_runs(incident):
                    self._due[incident.id] = None
            except StoreError as error:  # one incident with too many runs must not hold up the others
                _LOG.warning("Will try again to keep the bad runs of incident %s: %s", incident.id, error)
        return len(due) > _INCIDENTS_PER_TICK

    def _keep_bad_runs(self, incident: Incident) -> bool:
        """Return True if the incident needs no more."""
        runs, sampling = runs_of(self._store, self._settings, incident), self._settings.sampling
        if not runs.bad_means:
            return True
        bad = list_bad_runs(
            self._store,
            runs.in_cohort,
            arrived_since=incident.opened_at - nanoseconds(sampling.hot_window),
            limit=sampling.runs_per_incident,
            limits=self._settings.queries.limits(),
        )
        new = bad.keys() - {pin.trace_id for pin in pins_of_traces(self._store, bad)}
        publish_pins(self._store, [Pin(trace_id=each, reason=Reason.COHORT_EXAMPLE) for each in sorted(new)])
        return len(bad) == sampling.runs_per_incident
