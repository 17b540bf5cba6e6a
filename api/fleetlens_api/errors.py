"""The one shape of every error: `{"error": {"code", "message"}}`."""

import logging
from collections.abc import Mapping
from enum import StrEnum
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from pydantic import BaseModel, Field
from starlette.exceptions import HTTPException

from fleetlens_core.errors import FleetlensError
from fleetlens_core.store.errors import OverLimitError, StoreError

_LOG = logging.getLogger(__name__)

_MOST_FAULTS = 5
_LONGEST_MESSAGE = 1000


class Code(StrEnum):
    BAD_REQUEST = "bad_request"
    UNAUTHENTICATED = "unauthenticated"
    FORBIDDEN = "forbidden"
    NOT_FOUND = "not_found"
    METHOD_NOT_ALLOWED = "method_not_allowed"
    CONFLICT = "conflict"
    TOO_LARGE = "too_large"
    INVALID = "invalid"
    OVER_LIMIT = "over_limit"
    INTERNAL = "internal"
    UNAVAILABLE = "unavailable"


STATUS = {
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
_CODES = {status: code for code, status in reversed(STATUS.items())}
_HEADERS = {Code.UNAUTHENTICATED: {"WWW-Authenticate": "Bearer"}, Code.UNAVAILABLE: {"Retry-After": "2"}}


class Error(BaseModel):
    code: Code = Field(description="For programs.")
    message: str = Field(description="For people: the cause and, where there is one, the remedy.")


class ErrorBody(BaseModel):
    error: Error


class ApiError(FleetlensError):
    def __init__(self, code: Code, message: str) -> None:
        super().__init__(message)
        self.code = code


def error_response(code: Code, message: str, headers: Mapping[str, str] | None = None) -> JSONResponse:
    # A message may quote the request, which can be long or hold a lone surrogate.
    text = message[:_LONGEST_MESSAGE].encode(errors="replace").decode()
    body = ErrorBody(error=Error(code=code, message=text))
    return JSONResponse(body.model_dump(), STATUS[code], {**_HEADERS.get(code, {}), **(headers or {})})


def refusal(request: Request, code: Code, message: str, headers: Mapping[str, str] | None = None) -> Response:
    """A page for a browser, where pages are served, and otherwise JSON."""
    error_page = request.app.state.error_page
    page: Response | None = error_page(request, code, message) if error_page else None
    return page or error_response(code, message, headers)


def _fault(fault: Mapping[str, Any]) -> str:
    place, message = fault["loc"], fault["msg"]
    if fault["type"] == "extra_forbidden" and place[0] == "query":
        message = f"There is no such parameter. To filter by a dimension, write dimension={place[-1]}=VALUE"
    return f"{'.'.join(map(str, place))}: {message}"


def explain(error: Exception) -> tuple[Code, str]:
    """What the caller is told of a failure. The store's own words go only to the log."""
    match error:
        case ApiError():
            return error.code, str(error)
        case RequestValidationError(body=bytes()):
            return Code.INVALID, "Send the body as JSON, with `Content-Type: application/json`."
        case RequestValidationError():
            faults = [_fault(each) for each in error.errors()[:_MOST_FAULTS]]
            return Code.INVALID, "; ".join(faults)
        case HTTPException():
            return _CODES.get(error.status_code, Code.BAD_REQUEST), error.detail
        case OverLimitError():
            return Code.OVER_LIMIT, (
                "The query passed its time or memory limit. Ask for a shorter time or a smaller page,"
                " or raise queries.timeout or queries.memory."
            )
        case StoreError():
            _LOG.warning("A request failed: %s", error)
            return Code.UNAVAILABLE, "ClickHouse did not answer the query. The server's log has the cause."
        case FleetlensError():
            return Code.INVALID, str(error)
    return Code.INTERNAL, "Fleetlens failed. The server's log has the cause."


def handle_errors(app: FastAPI) -> None:
    async def respond(request: Request, error: Exception) -> Response:
        return refusal(request, *explain(error), error.headers if isinstance(error, HTTPException) else None)

    for kind in (FleetlensError, RequestValidationError, HTTPException, Exception):
        app.add_exception_handler(kind, respond)
