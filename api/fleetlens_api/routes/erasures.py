"""Erasing by trace, session or tenant."""

from datetime import datetime
from typing import Self

from fastapi import APIRouter
from pydantic import model_validator

from fleetlens_analytics.erasure import request
from fleetlens_analytics.erasure.request import Target
from fleetlens_api.dependencies import LimitsDep, SettingsDep, StoreDep
from fleetlens_api.errors import ApiError, Code
from fleetlens_api.models import Model
from fleetlens_api.parameters import Text, TraceId
from fleetlens_core.clock import to_datetime

router = APIRouter(prefix="/api/v1", tags=["erasures"])


class NewErasure(Model):
    """Exactly one of the three."""

    trace_id: TraceId | None = None
    session_id: Text | None = None
    tenant: Text | None = None

    @model_validator(mode="after")
    def _check_one(self) -> Self:
        if len(self.model_dump(exclude_none=True)) != 1:
            raise ValueError("give exactly one of trace_id, session_id and tenant")
        return self


class Erasure(Model):
    id: str
    target: Target
    requested_at: datetime
    traces: int
    """How many have been erased so far."""
    done_at: datetime | None
    """When nothing was left. Null while a large erasure goes on in the background."""


def _model(erasure: request.Erasure) -> Erasure:
    return Erasure(
        id=erasure.id,
        target=erasure.target,
        requested_at=to_datetime(erasure.requested_at),
        traces=erasure.traces,
        done_at=None if erasure.done_at is None else to_datetime(erasure.done_at),
    )


@router.post("/erasures")
def erase(store: StoreDep, settings: SettingsDep, body: NewErasure) -> Erasure:
    """Delete a trace, or the traces so far of a session or a tenant. This cannot be undone."""
    ((target, value),) = body.model_dump(exclude_none=True).items()
    erasure = request.request_erasure(store, Target(target), value)
    request.run_round(store, settings, erasure)
    return _model(erasure)


@router.get("/erasures/{erasure_id}")
def get_erasure(store: StoreDep, limits: LimitsDep, erasure_id: Text) -> Erasure:
    """How far an erasure has got."""
    if erasure := request.find_erasure(store, erasure_id, limits):
        return _model(erasure)
    raise ApiError(Code.NOT_FOUND, "There is no such erasure.")
