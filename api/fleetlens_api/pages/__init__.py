"""The web pages: HTML made on the server, with one style sheet and one small script."""

from fastapi import APIRouter

from fleetlens_api.pages import (
    assets,
    cohorts,
    coverage,
    findings,
    fleet,
    incidents,
    run,
    runs,
    sign_in,
)
from fleetlens_api.pages.rendering import error_page

__all__ = ["error_page", "router"]

router = APIRouter(include_in_schema=False)
for _module in (assets, sign_in, fleet, incidents, findings, cohorts, runs, run, coverage):
    router.include_router(_module.router)
