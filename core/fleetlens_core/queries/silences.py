"""The table `silences`: operators' requests to mute notifications for a while."""

from collections.abc import Sequence

from fleetlens_core.clock import END_OF_TIME
from fleetlens_core.model.incident import Silence
from fleetlens_core.store import Store, Values

TABLE = "silences"

_MAX_ACTIVE = 10_000
_MAX_IN_PERIOD = 2000


def insert(store: Store, silence: Silence) -> None:
    store.insert(TABLE, [silence])


def by_id(store: Store, silence_id: str, limits: Values = None) -> Silence | None:
    found = store.select(Silence, "FROM silences FINAL WHERE id = {id:String}", {"id": silence_id}, limits)
    return next(iter(found), None)


def last_with_id_prefix(store: Store, prefix: str) -> Silence | None:
    clauses = "FROM silences FINAL WHERE startsWith(id, {prefix:String}) ORDER BY id DESC LIMIT 1"
    return next(iter(store.select(Silence, clauses, {"prefix": prefix})), None)


def active(
    store: Store, *, before: tuple[int, str] | None = None, limit: int = _MAX_ACTIVE, limits: Values = None
) -> list[Silence]:
    """Return the silences that have not ended, newest first.

    `before` is the `created_at` and `id` of the last silence on the previous page.
    """
    at, silence_id = before or (END_OF_TIME, "")
    return store.select(
        Silence,
        "FROM silences FINAL WHERE ends_at > {now:Int64} AND (created_at, id) < ({at:Int64}, {id:String})"
        " ORDER BY created_at DESC, id DESC LIMIT {limit:UInt32}",
        {"now": store.clock.now(), "at": at, "id": silence_id, "limit": limit},
        limits,
    )


def for_incidents_or_period(
    store: Store, incident_ids: Sequence[str], since: int, until: int, limits: Values = None
) -> list[Silence]:
    """Return the silences made for these incidents, then any others that were active during the period."""
    return store.select(
        Silence,
        "FROM silences FINAL WHERE incident_id IN {ids:Array(String)}"
        " OR (ends_at >= {since:Int64} AND created_at <= {until:Int64})"
        f" ORDER BY incident_id IN {{ids:Array(String)}} DESC, created_at DESC LIMIT {_MAX_IN_PERIOD}",
        {"ids": list(incident_ids), "since": since, "until": until},
        limits,
    )
