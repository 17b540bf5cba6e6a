"""The web pages. The server renders the HTML, and every page uses one style sheet and one small script.

A page handler gets its data from `fleetlens_api.services`, and renders a file in `templates/`.

1. Shared by all pages: `rendering.py`, `parameters.py`, `formats.py`, `forms.py`, `names.py`, `charts.py` and
   `evidence.py`.
2. The pages: `fleet.py`, `incidents.py`, `cohorts.py`, `comparison.py`, `runs.py`, `run.py`,
   `conversation.py`, `judges.py`, `sign_in.py`, `sign_on.py` and `reference.py`.
3. Parts of pages: `incident_charts.py`, `heat_map.py`, `cohort_forms.py`, `waterfall.py` and
   `context_charts.py`.
"""

from fastapi import APIRouter

from fleetlens_api.pages import (
    cohorts,
    comparison,
    conversation,
    fleet,
    incidents,
    judges,
    reference,
    rendering,
    runs,
    sign_in,
)
from fleetlens_api.pages.rendering import error_page

__all__ = ["error_page", "router"]

router = APIRouter(include_in_schema=False)
_MODULES = (rendering, sign_in, fleet, incidents, cohorts, comparison, runs, conversation, judges, reference)
for _module in _MODULES:
    router.include_router(_module.router)
