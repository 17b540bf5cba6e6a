"""The `action_log` table: who changed what through the API or the pages."""

from fleetlens_core.clock import END_OF_TIME
from fleetlens_core.model import Row
from fleetlens_core.model.owners import Owners
from fleetlens_core.store import Store, Values


class LoggedAction(Row, kw_only=True):
    id: str
    created_at: int
    author: str
    action: str
    path: str
    within: Owners = {}
    """The author's limits."""


def log_action(store: Store, action: LoggedAction) -> None:
    store.insert("action_log", [action])


def newest_actions(
    store: Store,
    *,
    author: str | None,
    period: tuple[int, int],
    before: tuple[int, str] | None,
    limit: int,
    limits: Values = None,
) -> list[LoggedAction]:
    """`before` is the `created_at` and `id` of the last action on the previous page."""
    at, action_id = before or (END_OF_TIME, "")
    return store.select(
        LoggedAction,
        "FROM action_log FINAL WHERE created_at >= {since:Int64} AND created_at < {until:Int64}"
        " AND (created_at, id) < ({at:Int64}, {id:String})"
        " AND ({author:String} = '' OR author = {author:String})"
        f" ORDER BY created_at DESC, id DESC LIMIT {limit:d}",
        {"since": period[0], "until": period[1], "at": at, "id": action_id, "author": author or ""},
        limits,
    )
