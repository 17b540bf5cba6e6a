"""Turns exceptions into HTTP responses: JSON for programs, and a page for browsers."""

import logging
from collections.abc import Mapping
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException

from fleetlens_api.errors import ApiError, Code, Error, ErrorBody
from fleetlens_core.errors import FleetlensError
from fleetlens_core.queries.limited import OutsideError, SharedError
from fleetlens_core.store.errors import OverLimitError, StoreError

_LOG = logging.getLogger(__name__)

_MAX_VALIDATION_ERRORS = 5
MAX_MESSAGE_LENGTH = 1000

HTTP_STATUS = {
    Code.BAD_REQUEST: 400,
    Code.UNAUTHENTICATED: 401,
    Code.FORBIDDEN: 403,
    Code.NOT_FOUND: 404,
    Code.METHOD_NOT_ALLOWED: 405,
    Code.CONFLICT: 409,
    Code.TOO_LARGE: 413,
    Code.INVALID: 422,
    Code.OVER_LIMIT: 422,
    Code.INTERNAL: 500,
    Code.UNAVAILABLE: 503,
}
# Reversed, so that the first code wins where two codes have the same status.
_CODE_FOR_STATUS = {status: code for code, status in reversed(HTTP_STATUS.items())}
_HEADERS = {Code.UNAUTHENTICATED: {"WWW-Authenticate": "Bearer"}, Code.UNAVAILABLE: {"Retry-After": "2"}}


def add_error_handlers(app: FastAPI) -> None:
    async def respond(request: Request, error: Exception) -> Response:
        headers = error.headers if isinstance(error, HTTPException) else None
        return error_response(request, *describe_error(error), headers)

    for error_type in (FleetlensError, RequestValidationError, HTTPException, Exception):
        app.add_exception_handler(error_type, respond)


def error_response(
    request: Request, code: Code, message: str, headers: Mapping[str, str] | None = None
) -> Response:
    """Return an HTML page if a browser asked for one and this process serves pages. Otherwise return JSON."""
    error_page = request.app.state.error_page
    page: Response | None = error_page(request, code, message) if error_page else None
    if page:
        return page
    # A message may quote the request, so it can be long or contain a lone surrogate.
    text = message[:MAX_MESSAGE_LENGTH].encode(errors="replace").decode()
    body = ErrorBody(error=Error(code=code, message=text))
    return JSONResponse(body.model_dump(), HTTP_STATUS[code], {**_HEADERS.get(code, {}), **(headers or {})})


def describe_error(error: Exception) -> tuple[Code, str]:
    """Return the code and the message for the caller. ClickHouse's own error text goes only to the log."""
    match error:
        case ApiError():
            return error.code, str(error)
        case RequestValidationError(body=bytes()):
            return Code.INVALID, "Send the body as JSON, with `Content-Type: application/json`."
        case RequestValidationError():
            problems = error.errors()[:_MAX_VALIDATION_ERRORS]
            return Code.INVALID, "; ".join(map(_describe_invalid_field, problems))
        case HTTPException():
            return _CODE_FOR_STATUS.get(error.status_code, Code.BAD_REQUEST), error.detail
        case OutsideError():
            return Code.NOT_FOUND, str(error)
        case SharedError():
            return Code.FORBIDDEN, str(error)
        case OverLimitError():
            return Code.OVER_LIMIT, (
                "The query exceeded its time or memory limit. Ask for a shorter time range or a smaller page,"
                " or raise queries.timeout or queries.memory."
            )
        case StoreError():
            _LOG.warning("A request failed: %s", error)
            return (
                Code.UNAVAILABLE,
                "ClickHouse did not answer the query. See the server's log for the cause.",
            )
        case FleetlensError():
            return Code.INVALID, str(error)
    return Code.INTERNAL, "Fleetlens had an internal error. See the server's log for the cause."


def _describe_invalid_field(problem: Mapping[str, Any]) -> str:
    location, message = problem["loc"], problem["msg"]
    if problem["type"] == "extra_forbidden" and location[0] == "query":
        name = location[-1]
        message = f"There is no such parameter. To filter by a dimension, write dimension={name}=VALUE"
    return f"{'.'.join(map(str, location))}: {message}"
