"""Builds the FastAPI app that the API port serves."""

import asyncio
from collections.abc import Callable
from importlib.metadata import version
from typing import Any

from fastapi import Depends, FastAPI
from fastapi.telemetry import TelemetryConfig
from starlette.routing import Route

from fleetlens_api import mcp, pages, routes
from fleetlens_api.access import MCP_PATH, AccessMiddleware, accepted_scopes
from fleetlens_api.dependencies import log_changes
from fleetlens_api.error_responses import add_error_handlers
from fleetlens_api.errors import ErrorBody
from fleetlens_api.pages import sign_on
from fleetlens_api.routes import health, verdicts
from fleetlens_api.services.scores import Redact
from fleetlens_api.services.stop_list import StopList
from fleetlens_api.sign_in.failures import Failures
from fleetlens_api.sign_in.provider import Provider
from fleetlens_api.sign_in.sessions import Sessions
from fleetlens_core.access import Access
from fleetlens_core.model.health import Stall
from fleetlens_core.queries.limited import LimitedStore
from fleetlens_core.roles import Role
from fleetlens_core.settings import Settings
from fleetlens_core.store import Store

_MAX_CONCURRENT_REQUESTS = 8  # half of the store's connections
_ERROR_CONTENT = {"application/json": {"schema": {"$ref": "#/components/schemas/ErrorBody"}}}

# If a global OpenTelemetry provider is set, FastAPI would trace itself, perhaps into this same process.
_NO_TELEMETRY = TelemetryConfig(
    tracing=False, metrics=False, logs=False, operation_spans=False, auto_configure=False
)


class _App(FastAPI):
    def openapi(self) -> dict[str, Any]:
        """Add the token rules to the OpenAPI document. FastAPI cannot see them: a middleware applies them."""
        document = super().openapi()
        # FastAPI lists every enum that it meets. Fields refer only to `FindingKind` and `IncidentKind`.
        document["components"]["schemas"].pop("Kind", None)
        document["components"]["securitySchemes"] = {"token": {"type": "http", "scheme": "bearer"}}
        for path, operations in document["paths"].items():
            for method, operation in operations.items():
                scopes = accepted_scopes(method.upper(), path)
                operation["security"] = [{"token": [scope.value]} for scope in scopes]
                # Errors are JSON even if the route normally answers with another media type.
                for status in ("4XX", "503"):
                    operation["responses"][status]["content"] = _ERROR_CONTENT
        return document


def create_app(
    settings: Settings,
    store: Store,
    *,
    ready: Callable[[], str | None],
    redact: Redact,
    alive: Callable[[], str | None] = lambda: None,
    stalls: Callable[[], list[Stall]] = list,
) -> FastAPI:
    """Build the app. A process without the api role serves only the health routes.

    `ready` and `alive` return the reason why their probe should fail, or None if it should pass.
    `stalls` returns the stalled jobs of this process.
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
            503: {"model": ErrorBody, "description": "Unavailable. Try again after `Retry-After` seconds."},
        },
        telemetry=_NO_TELEMETRY,
    )
    app.state.settings = settings
    app.state.clock = store.clock
    # No route can reach the store except through this, so none can forget the caller's limits.
    app.state.store_for = lambda caller: (
        LimitedStore(store, caller.where, settings.queries.limits(), settings.access.shared_services)
        if caller.where
        else store
    )
    app.state.stop_list = StopList(store, settings)
    app.state.request_limit = asyncio.Semaphore(_MAX_CONCURRENT_REQUESTS)
    app.state.ready = ready
    app.state.alive = alive
    app.state.stalls = stalls
    app.state.redact = redact
    app.state.error_page = pages.error_page if serves_api else None
    access = Access(settings)
    # Only the api role reads the secrets of sign-on, so the others need not be given them.
    sign_on_settings = settings.sign_on if serves_api else None
    app.state.sessions = Sessions(settings, access, store, sign_on_settings)
    app.state.failures = Failures(store.clock)
    app.add_middleware(AccessMiddleware, settings, access, app.state.sessions)
    add_error_handlers(app)
    if serves_api:
        verdicts.add_routes(app)
        for router in (routes.router, pages.router):
            app.include_router(router, dependencies=[Depends(log_changes, scope="function")])
        app.router.routes.append(Route(MCP_PATH, mcp.Endpoint(), methods=["POST"]))
    if sign_on_settings:
        app.state.provider = Provider(sign_on_settings, sign_on.callback_url(settings), store.clock)
        app.include_router(sign_on.router)
    app.include_router(health.router)
    return app
