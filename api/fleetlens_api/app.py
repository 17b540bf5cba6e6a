"""Puts the app together."""

import asyncio
import importlib
import pkgutil
from collections.abc import Callable
from importlib.metadata import version
from typing import Any

from fastapi import FastAPI
from fastapi.telemetry import TelemetryConfig

from fleetlens_api import health, pages, reference, routes
from fleetlens_api.cookie import Cookies
from fleetlens_api.errors import ErrorBody, handle_errors
from fleetlens_api.guard import Guard
from fleetlens_api.schema import describe_access
from fleetlens_api.services.scores import Redact
from fleetlens_core.access import Access
from fleetlens_core.model.health import Stall
from fleetlens_core.roles import Role
from fleetlens_core.settings import Settings
from fleetlens_core.store import Store

_REQUESTS_AT_ONCE = 8  # half of the store's connections

# With a global provider set, FastAPI would trace itself, perhaps into this very process.
_NO_TELEMETRY = TelemetryConfig(
    tracing=False, metrics=False, logs=False, operation_spans=False, auto_configure=False
)


class _App(FastAPI):
    def openapi(self) -> dict[str, Any]:
        schema = super().openapi()
        describe_access(schema)
        return schema


def create_app(
    settings: Settings,
    store: Store,
    *,
    ready: Callable[[], str | None],
    redact: Redact,
    alive: Callable[[], str | None] = lambda: None,
    stalls: Callable[[], list[Stall]] = list,
) -> FastAPI:
    """`ready` and `alive` give the reason for failing a probe. `stalls` gives this process's stalled jobs.

    Without the api role there are only the health routes.
    """
    serves_api = Role.API in settings.roles
    app = _App(
        title="Fleetlens",
        version=version("fleetlens"),
        openapi_url="/openapi.json" if serves_api else None,
        docs_url=None,
        redoc_url=None,
        redirect_slashes=False,
        generate_unique_id_function=lambda route: route.name,
        responses={
            "4XX": {"model": ErrorBody, "description": "The request was refused."},
            503: {"model": ErrorBody, "description": "Not now. Try again after `Retry-After` seconds."},
        },
        telemetry=_NO_TELEMETRY,
    )
    app.state.settings = settings
    app.state.store = store
    app.state.turns = asyncio.Semaphore(_REQUESTS_AT_ONCE)
    app.state.ready = ready
    app.state.alive = alive
    app.state.stalls = stalls
    app.state.redact = redact
    app.state.error_page = pages.error_page if serves_api else None
    access = Access(settings)
    app.state.cookies = Cookies(access, store.clock)
    app.add_middleware(Guard, settings, access, app.state.cookies)
    handle_errors(app)
    if serves_api:
        for module in pkgutil.iter_modules(routes.__path__):
            app.include_router(importlib.import_module(f"{routes.__name__}.{module.name}").router)
        app.include_router(reference.router)
        app.include_router(pages.router)
    app.include_router(health.router)
    return app
