"""FastAPI dependencies. A route or a page receives one by using its type for a parameter."""

import asyncio
from collections.abc import AsyncIterator
from typing import Annotated

from fastapi import Depends, Request
from fastapi.concurrency import run_in_threadpool

from fleetlens_api.access import READ_METHODS, accepted_scopes
from fleetlens_api.errors import ApiError, Code
from fleetlens_api.models.incidents import Remark
from fleetlens_api.services.actions import log_action, signed
from fleetlens_api.services.stop_list import StopList
from fleetlens_core.caller import Caller
from fleetlens_core.settings import Settings
from fleetlens_core.settings.access import Scope
from fleetlens_core.store import Store

_MAX_CHOICE_LENGTH = 40

# The dependencies are coroutines, so that FastAPI does not use a worker thread to run them.


def store_of(request: Request) -> Store:
    """Return a store that has only what the caller may see."""
    store: Store = request.app.state.store_for(request.state.caller)
    return store


def stop_list_of(request: Request) -> StopList:
    stop_list: StopList = request.app.state.stop_list
    return stop_list


async def store_in_turn(request: Request) -> AsyncIterator[Store]:
    """Limit how many requests use the store at once, so that slow ones leave connections for ingest."""
    request_limit: asyncio.Semaphore = request.app.state.request_limit
    try:
        async with asyncio.timeout(request.app.state.settings.queries.timeout.total_seconds()):
            await request_limit.acquire()
    except TimeoutError:
        raise ApiError(Code.UNAVAILABLE, "Too many queries are running. Try again shortly.") from None
    try:
        yield store_of(request)
    finally:
        request_limit.release()


async def log_changes(request: Request) -> AsyncIterator[None]:
    """Log every write that needs `respond` or `admin`, once it has succeeded and before it is answered."""
    yield
    path = request.scope["path"]
    scopes = accepted_scopes(request.method, path)
    if request.method in READ_METHODS or {Scope.RESPOND, Scope.ADMIN}.isdisjoint(scopes):
        return
    action = request.scope["route"].name
    # One form may offer several actions.
    if not path.startswith("/api/") and "action" in (form := await request.form()):
        action += f":{form['action']}"[:_MAX_CHOICE_LENGTH]
    await run_in_threadpool(log_action, store_of(request), request.state.caller, action, path)


async def _settings(request: Request) -> Settings:
    settings: Settings = request.app.state.settings
    return settings


async def _caller(request: Request) -> Caller:
    caller: Caller = request.state.caller
    return caller


async def _remark(request: Request, remark: Remark | None = None) -> Remark:
    return signed(remark or Remark(), request.state.caller)


StoreDep = Annotated[Store, Depends(store_in_turn, scope="function")]
SettingsDep = Annotated[Settings, Depends(_settings)]
CallerDep = Annotated[Caller, Depends(_caller)]
"""Who is calling. `AccessMiddleware` has already checked that their scopes allow the request."""
RemarkDep = Annotated[Remark, Depends(_remark)]
"""The request's optional body, signed with the caller's name."""
