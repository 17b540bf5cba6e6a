"""Operators' requests not to be notified for a while. A silenced incident is still tracked and shown."""

import secrets
from collections.abc import Iterable

import msgspec

from fleetlens_analytics.incidents.changes import write
from fleetlens_core.rows.incident import Incident, Silence
from fleetlens_core.store import Store, Values

_MOST_ACTIVE = 10_000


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
    silence = Silence(
        id=secrets.token_hex(16),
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
    write(store, "silences", [silence])
    return silence


def end_silence(store: Store, silence_id: str, limits: Values = None) -> Silence | None:
    """None if there is no such silence. Ending one that is over changes nothing."""
    found = store.select(Silence, "FROM silences FINAL WHERE id = {id:String}", {"id": silence_id}, limits)
    now = store.clock.now()
    if found and found[0].ends_at > now:
        found = [msgspec.structs.replace(found[0], ends_at=now, version=1)]
        write(store, "silences", found)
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


def silenced_until(incident: Incident, silences: Iterable[Silence]) -> int | None:
    return max((each.ends_at for each in silences if _covers(each, incident)), default=None)


def _covers(silence: Silence, incident: Incident) -> bool:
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
