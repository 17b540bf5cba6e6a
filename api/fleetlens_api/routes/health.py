"""The routes that every role serves, for probes and for Prometheus."""

from fastapi import APIRouter, Request, Response
from fastapi.responses import PlainTextResponse
from prometheus_client import CONTENT_TYPE_LATEST

from fleetlens_api.errors import ApiError, Code
from fleetlens_api.models.base import Health
from fleetlens_core.metrics import exposition

router = APIRouter(tags=["health"])


# This is a coroutine, so that it answers even while slow queries occupy every worker thread.
@router.get("/healthz")
async def check_health(request: Request) -> Health:
    """Check that the process is alive. Returns 503 if a job has died or hung, which a restart would fix.

    This check does not query ClickHouse.
    """
    if reason := request.app.state.alive():
        raise ApiError(Code.UNAVAILABLE, reason)
    return Health(status="ok")


@router.get("/readyz")
def check_readiness(request: Request) -> Health:
    """Check that the process can do the work of its roles. If it cannot, returns 503 with the reason."""
    if reason := request.app.state.ready():
        raise ApiError(Code.UNAVAILABLE, reason)
    return Health(status="ready")


@router.get("/metrics", response_class=PlainTextResponse)
def get_metrics() -> Response:
    """Get the metrics of this process, in the Prometheus text format."""
    return Response(exposition(), media_type=CONTENT_TYPE_LATEST)
