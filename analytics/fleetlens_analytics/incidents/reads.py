"""Reads incidents as operators see them: the stored rows, with the latest actions and silences applied."""

from collections.abc import Sequence
from dataclasses import dataclass

from fleetlens_analytics.incidents.actions import (
    apply_actions,
    covers,
    in_time_order,
    read_actions,
    silenced_until,
)
from fleetlens_analytics.incidents.shared import describe_own_part
from fleetlens_core.model.finding import Finding
from fleetlens_core.model.incident import Action, ActionKind, Incident, Silence
from fleetlens_core.model.owners import is_inside
from fleetlens_core.queries import incident_actions, incidents, silences
from fleetlens_core.queries.findings import findings_by_key
from fleetlens_core.queries.incident_findings import finding_ids_page
from fleetlens_core.queries.incidents import IncidentFilter
from fleetlens_core.store import Store, Values

_MAX_EARLIER_OCCURRENCES = 20
_MAX_SILENCES_PER_INCIDENT = 50


@dataclass(frozen=True)
class IncidentView:
    incident: Incident
    actions: list[Action]
    """Oldest first. Includes the start, and any early end, of each silence that covered the incident."""
    silenced_until: int | None
    silences: dict[str, Silence]
    """The silences in `actions`, by id. The action that starts a silence has the silence's id."""
    shared: bool = False
    """True if some of its runs are known to be outside the caller's limits, so that they may not act."""
    in_part: bool = False
    """True if it describes only the caller's runs. The others are another team's, or nobody's yet."""


def list_incidents(
    store: Store,
    wanted: IncidentFilter,
    *,
    before: tuple[int, str] | None = None,
    limit: int,
    limits: Values = None,
) -> list[IncidentView]:
    """Return a page of incidents, newest first. `before` is the `opened_at` and `id` of the last one read."""
    statuses = (
        incident_actions.resulting_statuses(store, limits=limits, lasting_only=True)
        if wanted.statuses
        else {}
    )
    found = incidents.matching(store, wanted, statuses, before=before, limit=limit, limits=limits)
    return _views(store, found, limits)


def read_incident(store: Store, incident_id: str, limits: Values = None) -> IncidentView | None:
    return next(iter(_views(store, incidents.by_ids(store, [incident_id], limits), limits)), None)


def earlier_occurrences(store: Store, incident: Incident, limits: Values = None) -> list[IncidentView]:
    """Return earlier occurrences of the problem, newest first. If there are many, those with notes win."""
    if not incident.previous_id:
        return []
    previous_ids = incidents.previous_ids(store, incident, limits)
    chain, current = [], incident.previous_id
    while current in previous_ids:
        chain.append(current)
        current = previous_ids.pop(current)
    found = incidents.newest_among(
        store,
        chain[:_MAX_EARLIER_OCCURRENCES],
        preferred=incident_actions.incidents_with_notes(store, chain, limits),
        limit=_MAX_EARLIER_OCCURRENCES,
        limits=limits,
    )
    return _views(store, sorted(found, key=lambda each: -each.occurrence), limits)


def incident_findings(
    store: Store, incident_id: str, *, after: str = "", limit: int, limits: Values = None
) -> tuple[list[Finding], str | None]:
    """Return a page of the incident's findings in order of id, and the `after` value for the next page.

    Expired findings are left out, so a page can be short even though more pages follow.
    """
    keys = finding_ids_page(store, incident_id, after=after, limit=limit + 1, limits=limits)
    page = keys[:limit]
    return findings_by_key(store, page, limits), page[-1][1] if len(keys) > limit else None


def _views(store: Store, stored: Sequence[Incident], limits: Values) -> list[IncidentView]:
    if not stored:
        return []
    in_part = {each.id: each for each in stored if not is_inside(each.owners, store.within)}
    describe_own_part(store, list(in_part.values()))
    actions = read_actions(store, [incident.id for incident in stored], limits)
    for (
        incident
    ) in stored:  # first, because an action can end an incident, and later silences do not cover it
        apply_actions(incident, actions.get(incident.id, ()))
    covering = _covering_silences(store, stored, limits)
    # The author and note of an early end are stored as an action under the silence's id.
    ended_early = {silence.id for own in covering.values() for silence in own if silence.ended_early}
    end_actions = read_actions(store, ended_early, limits)
    active = silences.active(store, limits=limits)
    views = []
    for incident in stored:
        history = [*actions.get(incident.id, ())]
        for silence in covering[incident.id]:
            history.append(_start_action(silence, incident.id))
            if silence.ended_early:
                history += end_actions.get(silence.id) or [_anonymous_end_action(silence, incident.id)]
        views.append(
            IncidentView(
                incident,
                actions=in_time_order(history),
                silenced_until=silenced_until(incident, active) if incident.ended_at is None else None,
                silences={silence.id: silence for silence in covering[incident.id]},
                shared=not incident.belongs_to(store.within),
                in_part=incident.id in in_part,
            )
        )
    return views


def _covering_silences(store: Store, stored: Sequence[Incident], limits: Values) -> dict[str, list[Silence]]:
    """Return, by incident id, the silences that were made for the incident or covered it at some time."""
    now = store.clock.now()
    since = min(incident.opened_at for incident in stored)
    until = max(incident.ended_at or now for incident in stored)
    candidates = silences.for_incidents_or_period(store, [each.id for each in stored], since, until, limits)

    def applies(silence: Silence, incident: Incident) -> bool:
        overlaps = silence.created_at <= (incident.ended_at or now) and silence.ends_at >= incident.opened_at
        return silence.incident_id == incident.id or (overlaps and covers(silence, incident))

    return {
        incident.id: [each for each in candidates if applies(each, incident)][:_MAX_SILENCES_PER_INCIDENT]
        for incident in stored
    }


def _start_action(silence: Silence, incident_id: str) -> Action:
    return Action(
        id=silence.id,
        incident_id=incident_id,
        kind=ActionKind.SILENCE,
        author=silence.author,
        note=silence.note,
        created_at=silence.created_at,
    )


def _anonymous_end_action(silence: Silence, incident_id: str) -> Action:
    return Action(id="", incident_id=incident_id, kind=ActionKind.UNSILENCE, created_at=silence.ends_at)
