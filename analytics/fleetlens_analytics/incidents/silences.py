"""Operators' requests not to be notified for a while. A silenced incident is still tracked and shown."""

from collections.abc import Iterable, Sequence

import msgspec

from fleetlens_analytics.incidents.actions import REPEAT_WITHIN, latest_alike
from fleetlens_analytics.incidents.claims import stable_id
from fleetlens_core.model.incident import Action, ActionKind, Incident, Silence
from fleetlens_core.store import Store, Values

_MOST_ACTIVE = 10_000
_MOST_SHOWN = 2000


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
    """Silence an incident with its recurrences, or whatever matches the kind, agent and environment."""
    now = store.clock.now()
    request = incident.id if incident else "", kind, agent, environment, author, note, duration
    latest, silence_id = latest_alike(store, Silence, "silences", *request)
    # A script that renews a short silence is not repeating itself.
    if latest and latest.ends_at > now and now - latest.created_at < min(REPEAT_WITHIN, duration // 10):
        return latest
    silence = Silence(
        id=silence_id,
        incident_id=incident.id if incident else "",
        cause=incident.cause if incident else "",
        kind=incident.kind if incident else kind,
        agent=incident.agent if incident else agent,
        environment=incident.environment if incident else environment,
        author=author,
        note=note,
        created_at=now,
        ends_at=now + duration,
    )
    store.insert("silences", [silence])
    return silence


def end_silence(
    store: Store, silence_id: str, limits: Values = None, *, author: str = "", note: str = ""
) -> Silence | None:
    """None if there is no such silence. Ending one that is over changes nothing."""
    found = store.select(Silence, "FROM silences FINAL WHERE id = {id:String}", {"id": silence_id}, limits)
    now = store.clock.now()
    if found and found[0].ends_at > now:
        if author or note:
            action = Action(
                id=stable_id(silence_id, ActionKind.UNSILENCE),
                incident_id=silence_id,
                kind=ActionKind.UNSILENCE,
                author=author,
                note=note,
                created_at=now,
            )
            store.insert("incident_actions", [action])
        found = [msgspec.structs.replace(found[0], ends_at=now, version=1)]
        store.insert("silences", found)
    return found[0] if found else None


def active_silences(
    store: Store, *, before: tuple[int, str] | None = None, limit: int = _MOST_ACTIVE, limits: Values = None
) -> list[Silence]:
    """Newest first. `before` is the `created_at` and `id` of the last one already read."""
    at, silence_id = before or (2**63 - 1, "")
    return store.select(
        Silence,
        "FROM silences FINAL WHERE ends_at > {now:Int64} AND (created_at, id) < ({at:Int64}, {id:String})"
        " ORDER BY created_at DESC, id DESC LIMIT {limit:UInt32}",
        {"now": store.clock.now(), "at": at, "id": silence_id, "limit": limit},
        limits,
    )


def silences_during(
    store: Store, incident_ids: Sequence[str], since: int, until: int, limits: Values = None
) -> list[Silence]:
    """Those made for the incidents, and then any others that were in force at some time in the range."""
    return store.select(
        Silence,
        "FROM silences FINAL WHERE incident_id IN {ids:Array(String)}"
        " OR (ends_at >= {since:Int64} AND created_at <= {until:Int64})"
        f" ORDER BY incident_id IN {{ids:Array(String)}} DESC, created_at DESC LIMIT {_MOST_SHOWN}",
        {"ids": list(incident_ids), "since": since, "until": until},
        limits,
    )


def silenced_until(incident: Incident, silences: Iterable[Silence]) -> int | None:
    return max((each.ends_at for each in silences if covers(each, incident)), default=None)


def covers(silence: Silence, incident: Incident) -> bool:
    # While an incident may be any of several agents', silencing one of them must not hide the rest.
    own_agent = silence.agent in ("", incident.agent) or incident.agents == [silence.agent]
    if silence.cause:
        own_agent = own_agent or silence.agent == incident.service
        own_signature = silence.cause == incident.cause and silence.environment == incident.environment
        return silence.incident_id == incident.id or (own_signature and own_agent)
    return (
        own_agent
        and not (silence.agent and incident.shared)
        and silence.kind in ("", incident.kind)
        and silence.environment in ("", incident.environment)
    )
