"""What every role answers, for probes and for Prometheus."""

from fastapi import APIRouter, Request, Response
from fastapi.responses import PlainTextResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from fleetlens_api.errors import ApiError, Code
from fleetlens_api.models import Model

router = APIRouter(tags=["health"])


class Health(Model):
    status: str


# A coroutine, so that it answers even while slow queries hold every worker thread.
@router.get("/healthz")
async def check_health(request: Request) -> Health:
    """The process is alive. 503 if a job has died or hung, so that a restart would help.

    This asks nothing of ClickHouse.
    """
    if reason := request.app.state.alive():
        raise ApiError(Code.UNAVAILABLE, reason)
    return Health(status="ok")


@router.get("/readyz")
def check_readiness(request: Request) -> Health:
    """The process can do its roles' work. Otherwise 503, with the reason."""
    if reason := request.app.state.ready():
        raise ApiError(Code.UNAVAILABLE, reason)
    return Health(status="ready")


@router.get("/metrics", response_class=PlainTextResponse)
def get_metrics() -> Response:
    """This process's metrics, in Prometheus's text format."""
    return Response(generate_latest(), media_type=CONTENT_TYPE_LATEST)
