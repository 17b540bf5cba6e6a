"""Silences: no notifications for a while."""

from datetime import datetime, timedelta
from typing import Annotated

from fastapi import APIRouter
from pydantic import Field

from fleetlens_analytics.incidents.silences import active_silences, add_silence, end_silence
from fleetlens_api.dependencies import LimitsDep, StoreDep
from fleetlens_api.errors import ApiError, Code
from fleetlens_api.models.incident import Id, Remark
from fleetlens_api.models.kinds import IncidentKind
from fleetlens_api.paging import DEFAULT_LIMIT, Cursor, Int64, Limit, Page, decode_cursor, paginate
from fleetlens_api.parameters import Text
from fleetlens_api.routes.incidents import find_incident
from fleetlens_core.clock import nanoseconds, to_datetime
from fleetlens_core.model import incident as rows
from fleetlens_core.settings.section import parse_duration

router = APIRouter(prefix="/api/v1", tags=["silences"])

_LONGEST = timedelta(days=90)  # a silence that outlives its reason hides the next outage


class IncidentSilence(Remark):
    duration: Annotated[str, Field(max_length=40, examples=["2h"])]
    """Such as `30m`, `2h` or `7d`; at most 90 days."""

    def length(self) -> int:
        try:
            duration = parse_duration(self.duration)
        except ValueError as error:
            raise ApiError(Code.INVALID, f"duration: {error}.") from error
        if not timedelta(0) < duration <= _LONGEST:
            raise ApiError(Code.INVALID, f"duration: must be more than 0 and at most {_LONGEST.days}d.")
        return nanoseconds(duration)


class NewSilence(IncidentSilence):
    """Covers the incidents that match every field given. With none, that is all of them."""

    kind: IncidentKind | None = None
    agent: Text | None = None
    environment: Text | None = None


class Silence(Remark):
    id: str
    incident_id: str | None
    """Set if it covers only this incident and its recurrences."""
    kind: IncidentKind | None
    agent: str | None
    environment: str | None
    created_at: datetime
    ends_at: datetime


def _model(silence: rows.Silence) -> Silence:
    return Silence(
        id=silence.id,
        incident_id=silence.incident_id or None,
        kind=IncidentKind(silence.kind) if silence.kind else None,
        agent=silence.agent or None,
        environment=silence.environment or None,
        author=silence.author or None,
        note=silence.note or None,
        created_at=to_datetime(silence.created_at),
        ends_at=to_datetime(silence.ends_at),
    )


@router.get("/silences")
def list_silences(
    store: StoreDep, limits: LimitsDep, limit: Limit = DEFAULT_LIMIT, cursor: Cursor = None
) -> Page[Silence]:
    """The silences in force, newest first."""
    before = decode_cursor(cursor, tuple[Int64, str]) if cursor else None
    silences = active_silences(store, before=before, limit=limit + 1, limits=limits)
    return paginate(silences, limit, lambda each: (each.created_at, each.id), _model)


@router.post("/silences", status_code=201)
def create_silence(wanted: NewSilence, store: StoreDep) -> Silence:
    """Silence incidents by kind, agent and environment, as for planned work."""
    fields = wanted.model_dump(mode="json", exclude={"duration"}, exclude_none=True)
    return _model(add_silence(store, wanted.length(), **fields))


@router.post("/incidents/{incident_id}/silence", status_code=201)
def silence_incident(incident_id: Id, wanted: IncidentSilence, store: StoreDep, limits: LimitsDep) -> Silence:
    """Silence one incident and its recurrences."""
    incident = find_incident(store, incident_id, limits).incident
    fields = wanted.model_dump(exclude={"duration"}, exclude_none=True)
    return _model(add_silence(store, wanted.length(), incident=incident, **fields))


@router.delete("/silences/{silence_id}")
def delete_silence(
    silence_id: Id, store: StoreDep, limits: LimitsDep, remark: Remark | None = None
) -> Silence:
    """End a silence now. What it held back is sent, if the incident is still open."""
    fields = remark.model_dump(include={"author", "note"}, exclude_none=True) if remark else {}
    if (silence := end_silence(store, silence_id, limits, **fields)) is None:
        raise ApiError(Code.NOT_FOUND, f"There is no silence {silence_id}.")
    return _model(silence)
