"""The outbox: what was sent where, and what came of it."""

from datetime import datetime

from fastapi import APIRouter

from fleetlens_analytics.alerts import deliveries
from fleetlens_api.dependencies import LimitsDep, StoreDep
from fleetlens_api.models import Model
from fleetlens_api.models.incident import Id
from fleetlens_api.paging import DEFAULT_LIMIT, Cursor, Int64, Limit, Page, decode_cursor, paginate
from fleetlens_api.parameters import Text
from fleetlens_core.clock import to_datetime
from fleetlens_core.model.incident_notification import DeliveryState, Event, Notification

router = APIRouter(prefix="/api/v1", tags=["deliveries"])


class Attempt(Model):
    attempted_at: datetime
    status_code: int | None
    error: str | None


class Delivery(Model):
    """One notification to one destination."""

    id: str
    """The `webhook-id` of every attempt."""
    incident_id: str
    destination: str
    """Its name in the settings."""
    event: Event
    state: DeliveryState
    created_at: datetime
    next_attempt_at: datetime | None
    """Not before this time. Null unless it is pending."""
    silenced_until: datetime | None
    """Set while a silence holds it back."""
    attempt_count: int
    attempts: list[Attempt]
    """The latest 20, oldest first."""


@router.get("/deliveries")
def list_deliveries(
    store: StoreDep,
    limits: LimitsDep,
    incident_id: Id | None = None,
    destination: Text | None = None,
    state: DeliveryState | None = None,
    limit: Limit = DEFAULT_LIMIT,
    cursor: Cursor = None,
) -> Page[Delivery]:
    """Notifications and the attempts to deliver them, newest first."""
    found = deliveries.list_deliveries(
        store,
        incident_id=incident_id or "",
        destination=destination or "",
        state=state or "",
        before=decode_cursor(cursor, tuple[Int64, str]) if cursor else None,
        limit=limit + 1,
        limits=limits,
    )
    attempts = deliveries.read_attempts(store, [each.id for each in found], limits)
    silenced = deliveries.silenced(store, found, limits)

    def model(each: Notification) -> Delivery:
        pending = each.state is DeliveryState.PENDING
        return Delivery(
            id=each.id,
            incident_id=each.incident_id,
            destination=each.destination,
            event=each.event,
            state=each.state,
            created_at=to_datetime(each.created_at),
            next_attempt_at=to_datetime(each.next_attempt_at or each.created_at) if pending else None,
            silenced_until=to_datetime(silenced[each.id].until) if each.id in silenced else None,
            attempt_count=each.attempts,
            attempts=[
                Attempt(
                    attempted_at=to_datetime(a.attempted_at), status_code=a.status_code, error=a.error or None
                )
                for a in attempts.get(each.id, [])
            ],
        )

    return paginate(found, limit, lambda each: (each.created_at, each.id), model)
