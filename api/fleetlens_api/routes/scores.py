"""Scores."""

from typing import Annotated

from fastapi import APIRouter, Body, Request
from pydantic import Discriminator, Field, Tag

from fleetlens_api.dependencies import ScopesDep, SettingsDep, StoreDep
from fleetlens_api.models import Model
from fleetlens_api.services import scores
from fleetlens_api.services.scores import NewScore
from fleetlens_core.model.score import Source
from fleetlens_core.settings.access import Scope

router = APIRouter(prefix="/api/v1", tags=["scores"])

# With a discriminator an error names the fault in the form that was sent, not in both.
_OneOrMany = Annotated[
    Annotated[NewScore, Tag("score")] | Annotated[list[NewScore], Field(max_length=10_000), Tag("scores")],
    Discriminator(lambda body: "scores" if isinstance(body, list) else "score"),
]


class ScoresAccepted(Model):
    accepted: int
    source: Source


@router.post("/scores")
def add_scores(
    request: Request,
    store: StoreDep,
    settings: SettingsDep,
    scopes: ScopesDep,
    body: Annotated[_OneOrMany, Body()],
) -> ScoresAccepted:
    """One score or a list, before or after the trace. A repeat counts once and a correction replaces.

    With the `score` scope they are a grader's. With only `ingest` they are the agent's own, and never
    replace a grader's.
    """
    sent = body if isinstance(body, list) else [body]
    source = Source.GRADER if Scope.SCORE in scopes else Source.AGENT
    scores.add_scores(store, settings, sent, source, request.app.state.redact)
    return ScoresAccepted(accepted=len(sent), source=source)
