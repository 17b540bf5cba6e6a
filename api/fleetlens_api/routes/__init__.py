"""The JSON API. A route only declares its parameters and calls a service.

A route's function name is its OpenAPI operation id, and its docstring is its description.
`access.py` checks tokens for every route, so the routes do not.

`health.py` is served by every role. The other modules are served by the api role. `verdicts.py` adds its
routes to the app itself.
"""

from fastapi import APIRouter

from fleetlens_api.routes import incidents, judges, reports, runs, stops, transcripts

router = APIRouter(prefix="/api/v1")
for _module in (runs, stops, transcripts, incidents, reports, judges):
    router.include_router(_module.router)
