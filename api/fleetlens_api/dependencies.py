"""What a route can ask for by annotating a parameter."""

import asyncio
from collections.abc import AsyncIterator
from typing import Annotated

from fastapi import Depends, Request

from fleetlens_api.errors import ApiError, Code
from fleetlens_core.settings import Settings
from fleetlens_core.settings.access import Scope
from fleetlens_core.store import Store

# These are coroutines so that FastAPI spends no worker thread on them.


async def _store(request: Request) -> AsyncIterator[Store]:
    """Requests take turns, so that slow ones cannot hold the connections that ingest needs."""
    turns: asyncio.Semaphore = request.app.state.turns
    try:
        async with asyncio.timeout(request.app.state.settings.queries.timeout.total_seconds()):
            await turns.acquire()
    except TimeoutError:
        raise ApiError(Code.UNAVAILABLE, "Too many queries are running. Try again shortly.") from None
    try:
        yield request.app.state.store
    finally:
        turns.release()


async def _settings(request: Request) -> Settings:
    settings: Settings = request.app.state.settings
    return settings


async def _limits(request: Request) -> dict[str, int]:
    return (await _settings(request)).queries.limits()


async def _scopes(request: Request) -> frozenset[Scope]:
    scopes: frozenset[Scope] = request.state.scopes
    return scopes


StoreDep = Annotated[Store, Depends(_store, scope="function")]
SettingsDep = Annotated[Settings, Depends(_settings)]
LimitsDep = Annotated[dict[str, int], Depends(_limits)]
"""The time and memory limits, to pass to every statement."""
ScopesDep = Annotated[frozenset[Scope], Depends(_scopes)]
"""The caller's scopes. The guard has already checked them against the route."""
