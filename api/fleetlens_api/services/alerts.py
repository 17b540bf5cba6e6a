"""Manages the silences that mute alerts, and lists the deliveries of alerts."""

from datetime import timedelta

from fleetlens_analytics.alerts.notifier import silenced_notifications
from fleetlens_analytics.incidents import actions
from fleetlens_analytics.incidents.reads import IncidentView
from fleetlens_api.errors import ApiError, Code
from fleetlens_api.models.base import Page
from fleetlens_api.models.incidents import Attempt, Delivery, IncidentSilence, NewSilence, Remark, Silence
from fleetlens_api.services.incidents import note_incident, require_own_incident
from fleetlens_api.services.parameters import decode_time_and_id, paginate
from fleetlens_core.clock import nanoseconds, to_datetime
from fleetlens_core.model import incident as stored
from fleetlens_core.model.kinds import Kind
from fleetlens_core.model.notification import DeliveryState, Notification
from fleetlens_core.queries import delivery_attempts, notifications, silences
from fleetlens_core.settings import Settings
from fleetlens_core.settings.section import parse_duration
from fleetlens_core.store import Store

_LONGEST_SILENCE = timedelta(days=90)  # a forgotten silence would hide the next outage


def list_silences(
    store: Store, settings: Settings, *, limit: int, cursor: str | None = None
) -> Page[Silence]:
    before = decode_time_and_id(cursor)
    active = silences.active(store, before=before, limit=limit + 1, limits=settings.queries.limits())
    return paginate(active, limit, lambda silence: (silence.created_at, silence.id), _silence_model)


def create_silence(store: Store, request: NewSilence) -> Silence:
    named = {"agent": request.agent, "environment": request.environment}
    limited = {name: value for name, value in named.items() if value and name in store.within}
    if store.within and not (limited and all(value in store.within[name] for name, value in limited.items())):
        raise ApiError(
            Code.FORBIDDEN,
            "With limited access, a silence must name an agent or an environment that your `where` lists."
            " Silence one incident instead, or use a token without `where`.",
        )
    fields = request.model_dump(mode="json", exclude={"duration"}, exclude_none=True)
    return _silence_model(actions.add_silence(store, _duration(request), **fields))


def silence_incident(store: Store, settings: Settings, incident_id: str, request: IncidentSilence) -> Silence:
    incident = require_own_incident(store, settings, incident_id).incident
    author, note = request.author or "", request.note or ""
    return _silence_model(
        actions.add_silence(store, _duration(request), incident=incident, author=author, note=note)
    )


def end_silence(store: Store, settings: Settings, silence_id: str, remark: Remark) -> Silence:
    author, note = remark.author or "", remark.note or ""
    silence = actions.end_silence(store, silence_id, settings.queries.limits(), author=author, note=note)
    if silence is None:
        raise ApiError(Code.NOT_FOUND, f"There is no silence {silence_id}.")
    return _silence_model(silence)


def own_silences(store: Store, settings: Settings, view: IncidentView) -> list[Silence]:
    """Return the active silences that were made for this incident or for an earlier occurrence of it.

    Silences by kind, agent or environment are left out, because they cover other incidents too.
    """
    active = silences.active(store, limits=settings.queries.limits())
    return [
        _silence_model(each)
        for each in active
        if each.cause and actions.silenced_until(view.incident, [each])
    ]


def unsilence_incident(store: Store, settings: Settings, incident_id: str, remark: Remark) -> None:
    """End the incident's own silences, and record the note exactly once."""
    own = own_silences(store, settings, require_own_incident(store, settings, incident_id))
    if not own:  # the silence expired while the operator was writing the note
        note_incident(store, settings, incident_id, remark)
    for index, silence in enumerate(own):
        end_silence(store, settings, silence.id, remark if index == 0 else Remark(author=remark.author))


def _duration(request: IncidentSilence) -> int:
    """Return the requested duration in nanoseconds."""
    try:
        duration = parse_duration(request.duration)
    except ValueError as error:
        raise ApiError(Code.INVALID, f"duration: {error}.") from error
    if not timedelta(0) < duration <= _LONGEST_SILENCE:
        raise ApiError(Code.INVALID, f"duration: must be more than 0 and at most {_LONGEST_SILENCE.days}d.")
    return nanoseconds(duration)


def _silence_model(silence: stored.Silence) -> Silence:
    return Silence(
        id=silence.id,
        incident_id=silence.incident_id or None,
        kind=Kind(silence.kind) if silence.kind else None,
        agent=silence.agent or None,
        environment=silence.environment or None,
        author=silence.author or None,
        note=silence.note or None,
        created_at=to_datetime(silence.created_at),
        ends_at=to_datetime(silence.ends_at),
    )


def list_deliveries(
    store: Store,
    settings: Settings,
    *,
    incident_id: str | None = None,
    destination: str | None = None,
    state: DeliveryState | None = None,
    limit: int,
    cursor: str | None = None,
) -> Page[Delivery]:
    limits = settings.queries.limits()
    found = notifications.newest(
        store,
        incident_id=incident_id or "",
        destination=destination or "",
        state=state or "",
        before=decode_time_and_id(cursor),
        limit=limit + 1,
        limits=limits,
    )
    attempts = delivery_attempts.by_notification(store, [each.id for each in found], limits)
    silenced = silenced_notifications(store, found, limits)

    def delivery_model(row: Notification) -> Delivery:
        pending = row.state is DeliveryState.PENDING
        return Delivery(
            id=row.id,
            incident_id=row.incident_id,
            destination=row.destination,
            event=row.event,
            state=row.state,
            created_at=to_datetime(row.created_at),
            next_attempt_at=to_datetime(row.next_attempt_at or row.created_at) if pending else None,
            silenced_until=to_datetime(silenced[row.id].until) if row.id in silenced else None,
            attempt_count=row.attempts,
            attempts=[
                Attempt(
                    attempted_at=to_datetime(attempt.attempted_at),
                    status_code=attempt.status_code,
                    error=attempt.error or None,
                )
                for attempt in attempts.get(row.id, [])
            ],
        )

    return paginate(found, limit, lambda row: (row.created_at, row.id), delivery_model)
