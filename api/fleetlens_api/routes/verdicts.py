"""Routes with which agents ask whether to go on.

They may get thousands of requests a second, so the app has them first, and they use no dependencies.
"""

from collections.abc import Callable, Coroutine
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.routing import APIRoute
from pydantic import ValidationError

from fleetlens_api.dependencies import stop_list_of
from fleetlens_api.models.base import TraceId
from fleetlens_api.models.stops import RunVerdict, RunVerdicts, VerdictQuery


async def get_run_verdict(request: Request, trace_id: TraceId) -> RunVerdict:
    """Say whether a run should go on. A run that has not arrived may go on.

    The first answer that says to stop is recorded as the time when the run was told.
    """
    (verdict,) = await stop_list_of(request).verdicts([trace_id], request.state.caller)
    return verdict


async def get_run_verdicts(request: Request, body: VerdictQuery) -> RunVerdicts:
    """Say for each of several runs whether it should go on."""
    return RunVerdicts(items=await stop_list_of(request).verdicts(body.trace_ids, request.state.caller))


class _BatchRoute(APIRoute):
    """Leaves only an invalid body to FastAPI's general handler, which costs more than the answer does."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        refuse = super().get_route_handler()

        async def handle(request: Request) -> Response:
            try:
                body = VerdictQuery.model_validate_json(await request.body())
            except ValidationError:
                return await refuse(request)
            verdicts = await get_run_verdicts(request, body)
            return Response(verdicts.model_dump_json(), media_type="application/json")

        return handle


def add_routes(app: FastAPI) -> None:
    """An included router would be matched several times for each request."""
    add = app.router.add_api_route
    add(
        "/api/v1/verdicts",
        get_run_verdicts,
        methods=["POST"],
        tags=["stops"],
        route_class_override=_BatchRoute,
    )
    add("/api/v1/runs/{trace_id}/verdict", get_run_verdict, tags=["stops"])
