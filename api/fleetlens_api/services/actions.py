"""Puts the caller's name on what they do, and keeps the log of it."""

import secrets
from datetime import datetime
from typing import TypeVar

from fleetlens_api.models.base import Page
from fleetlens_api.models.incidents import LoggedAction, Remark
from fleetlens_api.services.parameters import decode_time_and_id, paginate, time_range
from fleetlens_core.caller import Caller
from fleetlens_core.clock import to_datetime
from fleetlens_core.queries import action_log
from fleetlens_core.settings import Settings
from fleetlens_core.store import Store

_Remark = TypeVar("_Remark", bound=Remark)

_MAX_PATH_LENGTH = 300


def signed(remark: _Remark, caller: Caller) -> _Remark:
    """Replace the author that the request gave. It is kept only if the caller has no name of their own."""
    author = caller.name if caller.is_named else remark.author or caller.name
    return remark.model_copy(update={"author": author or None})


def log_action(store: Store, caller: Caller, action: str, path: str) -> None:
    now = store.clock.now()
    row = action_log.LoggedAction(
        id=secrets.token_hex(16),
        created_at=now,
        author=caller.name,
        action=action,
        path=path[:_MAX_PATH_LENGTH],
        within=store.within,
    )
    action_log.log_action(store, row)


def list_actions(
    store: Store,
    settings: Settings,
    *,
    author: str | None,
    since: datetime | None,
    until: datetime | None,
    limit: int,
    cursor: str | None,
) -> Page[LoggedAction]:
    found = action_log.newest_actions(
        store,
        author=author,
        period=time_range(since, until),
        before=decode_time_and_id(cursor),
        limit=limit + 1,
        limits=settings.queries.limits(),
    )
    return paginate(found, limit, lambda row: (row.created_at, row.id), _model)


def _model(row: action_log.LoggedAction) -> LoggedAction:
    return LoggedAction(
        author=row.author or None, action=row.action, path=row.path, created_at=to_datetime(row.created_at)
    )
