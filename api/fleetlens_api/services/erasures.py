"""Erases the data of a trace, a session or a tenant."""

from fleetlens_analytics.erasure.job import request_erasure, run_round
from fleetlens_api.errors import ApiError, Code
from fleetlens_api.models.traces import Erasure, NewErasure
from fleetlens_api.services.traces import require_inside, trace_status
from fleetlens_core.clock import to_datetime
from fleetlens_core.model import erasure as stored
from fleetlens_core.queries.erasures import find_erasure
from fleetlens_core.settings import Settings
from fleetlens_core.store import Store

_SKIPPED = (
    "Some matching runs were not erased. They have spans that are not known to be yours, or were stored by a"
    " release without limits. Repeat the request with a token that has no `where`."
)


def erase(store: Store, settings: Settings, wanted: NewErasure) -> Erasure:
    """Record the request and erase the first traces now. A background job erases any that remain."""
    ((target, value),) = wanted.model_dump(exclude_none=True).items()
    if wanted.trace_id and store.within:
        require_inside(store, trace_status(store, settings, wanted.trace_id))
    erasure = request_erasure(store, stored.Target(target), value)
    run_round(store.unlimited, settings, erasure)  # the request holds the caller's limits
    return _erasure_model(erasure)


def get_erasure(store: Store, settings: Settings, erasure_id: str) -> Erasure:
    if erasure := find_erasure(store, erasure_id, settings.queries.limits()):
        return _erasure_model(erasure)
    raise ApiError(Code.NOT_FOUND, "There is no such erasure.")


def _erasure_model(erasure: stored.Erasure) -> Erasure:
    return Erasure(
        id=erasure.id,
        target=erasure.target,
        requested_at=to_datetime(erasure.requested_at),
        traces=erasure.traces,
        skipped=erasure.skipped,
        warning=_SKIPPED if erasure.skipped else None,
        done_at=None if erasure.done_at is None else to_datetime(erasure.done_at),
    )
