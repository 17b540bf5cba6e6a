"""What operators do about incidents: acknowledge, close, accept, add a note, and silence.

The API only appends an action, and never writes the incident. Readers apply actions to the stored row,
so a change shows at once. The incidents job does the same, saves the result and notifies the destinations.

A silence only mutes notifications. A silenced incident is still tracked and shown.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence

import msgspec

from fleetlens_analytics.incidents.stages import WARNS_OF
from fleetlens_core.clock import MINUTE
from fleetlens_core.model.incident import (
    Action,
    ActionKind,
    Incident,
    IncidentStatus,
    Resolution,
    Silence,
    stable_id,
)
from fleetlens_core.queries import incident_actions, silences
from fleetlens_core.store import Store, Values

# The same request within this time is taken for a double click or a retry.
_DUPLICATE_WITHIN = MINUTE
_ID_PREFIX_LENGTH = 24
# The order of actions that have the same timestamp.
_TIE_ORDER = (
    ActionKind.ACKNOWLEDGE,
    ActionKind.STOP,
    ActionKind.SILENCE,
    ActionKind.UNSILENCE,
    ActionKind.ACCEPT_FINDING,
    ActionKind.ACCEPT,
    ActionKind.CLOSE,
    ActionKind.NOTE,
)


def record_action(
    store: Store, incident_id: str, kind: ActionKind, *, author: str = "", note: str = "", about: str = ""
) -> Action:
    """Store an action, unless it is a duplicate. For an action on one finding, `about` is its id."""
    now = store.clock.now()
    prefix = _id_prefix(store, incident_id, kind, author, note, about)
    previous = incident_actions.last_with_id_prefix(store, prefix)
    if previous and now - previous.created_at < _DUPLICATE_WITHIN:
        return previous
    action = Action(
        id=_next_id(prefix, previous),
        incident_id=incident_id,
        kind=kind,
        author=author,
        note=note,
        created_at=now,
        within=store.within,
    )
    incident_actions.insert(store, action)
    return action


def add_note(store: Store, incident_id: str, history: Iterable[Action], *, author: str, note: str) -> None:
    """Store a note, unless it is empty or the author has just written it with another action.

    That happens after a double click on "close": the second request finds the incident already closed.
    """
    since = store.clock.now() - _DUPLICATE_WITHIN
    duplicate = any(
        (each.author, each.note) == (author, note) and each.created_at > since for each in history
    )
    if note and not duplicate:
        record_action(store, incident_id, ActionKind.NOTE, author=author, note=note)


def read_actions(store: Store, incident_ids: Iterable[str], limits: Values = None) -> dict[str, list[Action]]:
    """Return each incident's latest actions, oldest first."""
    found: dict[str, list[Action]] = defaultdict(list)
    for action in in_time_order(incident_actions.latest(store, incident_ids, limits)):
        found[action.incident_id].append(action)
    return dict(found)


def in_time_order(actions: Iterable[Action]) -> list[Action]:
    return sorted(actions, key=lambda action: (action.created_at, _TIE_ORDER.index(action.kind)))


def apply_actions(incident: Incident, actions: Sequence[Action]) -> None:
    """Update the incident's status in place. Once the incident has ended, no action changes it."""
    for action in actions:
        if incident.ended_at is not None:
            return
        if not incident.belongs_to(action.within):  # another team's finding has joined since
            continue
        if action.kind is ActionKind.ACKNOWLEDGE:
            incident.status = IncidentStatus.ACKNOWLEDGED
        elif action.kind is ActionKind.CLOSE:
            incident.status, incident.resolution = IncidentStatus.CLOSED, Resolution.CLOSED
            incident.ended_at, incident.ended_within = action.created_at, action.within
        elif action.kind is ActionKind.ACCEPT:
            incident.status, incident.resolution = IncidentStatus.RESOLVED, Resolution.ACCEPTED
            incident.ended_at, incident.ended_within = action.created_at, action.within


def drop_lapsed_acknowledgement(incident: Incident, actions: Sequence[Action]) -> None:
    """Open the incident again if only limited callers acknowledged it, and another team has joined since."""
    limits = [action.within for action in actions if action.kind is ActionKind.ACKNOWLEDGE]
    if (
        incident.status is IncidentStatus.ACKNOWLEDGED
        and limits
        and not any(map(incident.belongs_to, limits))
    ):
        incident.status = IncidentStatus.OPEN


# Silences


def add_silence(
    store: Store,
    duration: int,
    *,
    incident: Incident | None = None,
    kind: str = "",
    agent: str = "",
    environment: str = "",
    author: str = "",
    note: str = "",
) -> Silence:
    """Silence one incident and its recurrences, or every incident with this kind, agent and environment."""
    now = store.clock.now()
    prefix = _id_prefix(
        store, incident.id if incident else "", kind, agent, environment, author, note, duration
    )
    previous = silences.last_with_id_prefix(store, prefix)
    # The window is shorter for a short silence, so that a script can renew it with an identical request.
    duplicate_within = min(_DUPLICATE_WITHIN, duration // 10)
    if previous and previous.ends_at > now and now - previous.created_at < duplicate_within:
        return previous
    silence = Silence(
        id=_next_id(prefix, previous),
        incident_id=incident.id if incident else "",
        cause=incident.cause if incident else "",
        kind=incident.kind if incident else kind,
        agent=incident.agent if incident else agent,
        environment=incident.environment if incident else environment,
        author=author,
        note=note,
        created_at=now,
        ends_at=now + duration,
        within=store.within,
    )
    silences.insert(store, silence)
    return silence


def end_silence(
    store: Store, silence_id: str, limits: Values = None, *, author: str = "", note: str = ""
) -> Silence | None:
    """End a silence now, if it is still active, and return it. Return None if there is no such silence."""
    silence, now = silences.by_id(store, silence_id, limits), store.clock.now()
    if silence is None or silence.ends_at <= now:
        return silence
    if author or note:
        action = Action(
            id=stable_id(silence_id, ActionKind.UNSILENCE),
            incident_id=silence_id,
            kind=ActionKind.UNSILENCE,
            author=author,
            note=note,
            created_at=now,
            within=silence.within,
        )
        incident_actions.insert(store, action)
    ended = msgspec.structs.replace(silence, ends_at=now, version=1)
    silences.insert(store, ended)
    return ended


def silenced_until(incident: Incident, candidates: Iterable[Silence]) -> int | None:
    """Return when the last silence that covers the incident ends, or None if none covers it."""
    return max((silence.ends_at for silence in candidates if covers(silence, incident)), default=None)


def covers(silence: Silence, incident: Incident) -> bool:
    if not incident.belongs_to(silence.within):
        return False
    # If an incident may belong to several agents, a silence on one of them must not mute it for the others.
    same_agent = silence.agent in ("", incident.agent) or incident.agents == [silence.agent]
    if silence.cause:  # the silence was made for one incident
        same_agent = same_agent or silence.agent == incident.service
        same_problem = silence.cause == incident.cause and silence.environment == incident.environment
        only_warned = silence.kind in WARNS_OF and silence.kind != incident.kind
        return silence.incident_id == incident.id or (same_problem and same_agent and not only_warned)
    return (
        same_agent
        and not (silence.agent and incident.has_several_agents)
        and silence.kind in ("", incident.kind)
        and silence.environment in ("", incident.environment)
    )


# The id of an action or a silence is a hash of the request, followed by a counter. If the same request
# reaches two API replicas at once, both write the same id, and the table keeps one row.


def _id_prefix(store: Store, *request: object) -> str:
    return stable_id(*request, *store.within.items())[:_ID_PREFIX_LENGTH]


def _next_id(prefix: str, previous: Action | Silence | None) -> str:
    counter = int(previous.id.removeprefix(prefix), 16) + 1 if previous else 0
    return f"{prefix}{counter:08x}"
