"""Everything that operators did about an incident, in time order.

A silence is recorded only in `silences`, and is shown in the history of each incident that it covered.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from fleetlens_analytics.incidents.actions import in_order, read_actions
from fleetlens_analytics.incidents.silences import covers, silences_during
from fleetlens_core.model.incident import Action, ActionKind, Incident, Silence
from fleetlens_core.store import Store, Values

_MOST_SILENCES_EACH = 50


@dataclass(frozen=True)
class History:
    actions: list[Action]
    silences: dict[str, Silence]
    """By id. The action that began a silence has the same id."""


def read_histories(
    store: Store,
    incidents: Sequence[Incident],
    own_actions: Mapping[str, Sequence[Action]],
    limits: Values = None,
) -> dict[str, History]:
    """`own_actions` must have been applied to the incidents, since an action can end one."""
    if not incidents:
        return {}
    now = store.clock.now()
    since = min(each.opened_at for each in incidents)
    until = max(each.ended_at or now for each in incidents)
    silences = silences_during(store, [each.id for each in incidents], since, until, limits)
    covering = {
        incident.id: [each for each in silences if _belongs(each, incident, now)][:_MOST_SILENCES_EACH]
        for incident in incidents
    }
    ended = {silence.id for each in covering.values() for silence in each if silence.ended_early}
    ends = read_actions(store, ended, limits)
    histories = {}
    for key, own in covering.items():
        actions = [*own_actions.get(key, ())]
        for silence in own:
            actions.append(_start(silence, key))
            if silence.ended_early:
                actions += ends.get(silence.id) or [_unsigned_end(silence, key)]
        histories[key] = History(in_order(actions), {each.id: each for each in own})
    return histories


def _belongs(silence: Silence, incident: Incident, now: int) -> bool:
    overlaps = silence.created_at <= (incident.ended_at or now) and silence.ends_at >= incident.opened_at
    return silence.incident_id == incident.id or (overlaps and covers(silence, incident))


def _start(silence: Silence, incident_id: str) -> Action:
    return Action(
        id=silence.id,
        incident_id=incident_id,
        kind=ActionKind.SILENCE,
        author=silence.author,
        note=silence.note,
        created_at=silence.created_at,
    )


def _unsigned_end(silence: Silence, incident_id: str) -> Action:
    return Action(id="", incident_id=incident_id, kind=ActionKind.UNSILENCE, created_at=silence.ends_at)
