"""Answers a mistake in a form with the same page, the message beside its field, and the input kept.

A page takes part in three steps:

1. Its router is an `APIRouter(route_class=FormRoute)`.
2. The handler that receives the form has `@on_mistake(show_again)`. `show_again` renders the page with
   `mistake=mistake` and `status=mistake.status`.
3. The template draws its fields with the macros in `forms.html`.
"""

import re
from collections.abc import Callable, Coroutine, Iterator
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

from fastapi import Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.datastructures import FormData, QueryParams
from fastapi.exceptions import RequestValidationError
from fastapi.routing import APIRoute

from fleetlens_api.dependencies import store_in_turn
from fleetlens_api.error_responses import HTTP_STATUS, MAX_MESSAGE_LENGTH, describe_error
from fleetlens_api.errors import ApiError, Code
from fleetlens_core.errors import FleetlensError
from fleetlens_core.settings.access import Scope
from fleetlens_core.store.errors import StoreError

_FIXABLE = (Code.INVALID, Code.OVER_LIMIT, Code.CONFLICT)  # the errors that other input may avoid
_NAMES_A_FIELD = re.compile(r"([a-z_]+): (.+)", re.DOTALL)


@dataclass(frozen=True)
class Mistake:
    field: str
    """The name of the field at fault, or "" if the error names none."""
    message: str
    status: int
    given: FormData | QueryParams
    """Everything that the form sent."""


_ShowAgain = Callable[[Request, Mistake], Response]
_Handler = TypeVar("_Handler", bound=Callable[..., Any])
_SHOW_AGAIN: dict[Callable[..., Any], _ShowAgain] = {}


def on_mistake(show_again: _ShowAgain) -> Callable[[_Handler], _Handler]:
    """Name the function that answers a mistake. It runs in a worker thread, and may query the store."""

    def register(handler: _Handler) -> _Handler:
        _SHOW_AGAIN[handler] = show_again
        return handler

    return register


@contextmanager
def checking(field: str) -> Iterator[None]:
    """Blame this field for any input that the block refuses."""
    try:
        yield
    except StoreError:
        raise
    except FleetlensError as error:
        raise ApiError(Code.INVALID, f"{field}: {error}") from error


class FormRoute(APIRoute):
    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()

        async def handle_form(request: Request) -> Response:
            try:
                return await handle(request)
            except (FleetlensError, RequestValidationError) as error:
                show_again = _SHOW_AGAIN.get(self.endpoint)
                wants_page = "text/html" in request.headers.get("accept", "")
                may_read = Scope.READ in request.state.caller.scopes  # the form's own scope may be another
                if not (
                    show_again and wants_page and may_read and (mistake := await _mistake(request, error))
                ):
                    raise
            async with asynccontextmanager(store_in_turn)(request):
                return await run_in_threadpool(show_again, request, mistake)

        return handle_form


async def _mistake(request: Request, error: Exception) -> Mistake | None:
    """Return None if no change to the form can fix the error."""
    code, message = describe_error(error)
    field = ""
    if code not in _FIXABLE:
        return None
    if isinstance(error, RequestValidationError):
        problem = error.errors()[0]
        if problem["loc"][0] == "path":
            return None
        field, message = str(next(iter(problem["loc"][1:]), "")), problem["msg"].removeprefix("Value error, ")
    elif named := _NAMES_A_FIELD.fullmatch(message):
        field, message = named.groups()
    given = await request.form() if request.method == "POST" else request.query_params
    sentence = message[:1].upper() + message[1:MAX_MESSAGE_LENGTH].removesuffix(".") + "."
    return Mistake(field, sentence, HTTP_STATUS[code], given)
