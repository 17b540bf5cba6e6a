"""What a route can ask for by annotating a parameter."""

from typing import Annotated

from fastapi import Depends, Request

from fleetlens_core.settings import Settings
from fleetlens_core.settings.access import Scope
from fleetlens_core.store import Store

# These are coroutines so that FastAPI spends no worker thread on them.


async def _store(request: Request) -> Store:
    store: Store = request.app.state.store
    return store


async def _settings(request: Request) -> Settings:
    settings: Settings = request.app.state.settings
    return settings


async def _limits(request: Request) -> dict[str, int]:
    return (await _settings(request)).queries.limits()


async def _scopes(request: Request) -> frozenset[Scope]:
    scopes: frozenset[Scope] = request.state.scopes
    return scopes


StoreDep = Annotated[Store, Depends(_store)]
SettingsDep = Annotated[Settings, Depends(_settings)]
LimitsDep = Annotated[dict[str, int], Depends(_limits)]
"""The time and memory limits, to pass to every statement."""
ScopesDep = Annotated[frozenset[Scope], Depends(_scopes)]
"""The caller's scopes. The guard has already checked them against the route."""
