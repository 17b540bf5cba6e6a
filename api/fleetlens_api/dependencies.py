"""FastAPI dependencies. A route or a page receives one by using its type for a parameter."""

import asyncio
from collections.abc import AsyncIterator
from typing import Annotated

from fastapi import Depends, Request

from fleetlens_api.errors import ApiError, Code
from fleetlens_core.caller import Caller
from fleetlens_core.settings import Settings
from fleetlens_core.store import Store

# The dependencies are coroutines, so that FastAPI does not use a worker thread to run them.


async def limited_store(request: Request) -> AsyncIterator[Store]:
    """Limit how many requests use the store at once, so that slow ones leave connections for ingest."""
    request_limit: asyncio.Semaphore = request.app.state.request_limit
    try:
        async with asyncio.timeout(request.app.state.settings.queries.timeout.total_seconds()):
            await request_limit.acquire()
    except TimeoutError:
        raise ApiError(Code.UNAVAILABLE, "Too many queries are running. Try again shortly.") from None
    try:
        yield request.app.state.store
    finally:
        request_limit.release()


async def _settings(request: Request) -> Settings:
    settings: Settings = request.app.state.settings
    return settings


async def _caller(request: Request) -> Caller:
    caller: Caller = request.state.caller
    return caller


StoreDep = Annotated[Store, Depends(limited_store, scope="function")]
SettingsDep = Annotated[Settings, Depends(_settings)]
CallerDep = Annotated[Caller, Depends(_caller)]
"""Who is calling. `AccessMiddleware` has already checked that their scopes allow the request."""
