"""The Conversation page, which shows a session's runs as one conversation."""

from typing import Annotated

from fastapi import APIRouter, Query, Request, Response

from fleetlens_api.dependencies import SettingsDep, StoreDep
from fleetlens_api.errors import ApiError, Code
from fleetlens_api.models.base import TraceId
from fleetlens_api.pages.parameters import FormText
from fleetlens_api.pages.readable import readable
from fleetlens_api.pages.rendering import render
from fleetlens_api.services.runs import get_run
from fleetlens_api.services.transcripts import RUNS_PER_PAGE, get_session_transcript, get_transcript
from fleetlens_core.phrases import Excerpt, excerpt, forms_of, unescape

router = APIRouter()

_CONTEXT = 2000  # characters on each side of a phrase in a turn that is too long to show whole


@router.get("/conversation")
def show_conversation(
    request: Request,
    store: StoreDep,
    settings: SettingsDep,
    session_id: FormText = "",
    run: TraceId | None = None,
    q: FormText = "",
    offset: Annotated[int, Query(ge=0)] = 0,
) -> Response:
    """Show a session, or else the part of its session that has `run`. The phrase `q` is marked."""
    if run:
        session_id = get_run(store, settings, run).session_id or ""
    if session_id:
        session = get_session_transcript(store, settings, session_id, offset=offset, around=run)
        transcripts = session.runs
    elif run:
        session, transcripts = None, [get_transcript(store, settings, run)]
    else:
        raise ApiError(Code.INVALID, "Give a session_id, or a trace id as run.")
    forms = forms_of(q)
    runs = [(each, [(turn, _marked(turn.text, forms)) for turn in each.turns]) for each in transcripts]
    of_run = [turns for each, turns in runs if each.trace_id == run]
    # The phrase may be in history that the run repeats, which an earlier run shows.
    with_phrase = (turn for turns in (*of_run, *(t for _, t in runs)) for turn, text in turns if text.match)
    return render(
        request,
        "conversation.html",
        session=session,
        runs=runs,
        chosen_run=run,
        phrase=q.strip(),
        found=next(with_phrase, None),
        runs_per_page=RUNS_PER_PAGE,
    )


def _marked(text: str, forms: list[str]) -> Excerpt:
    """Laying a text out changes its spaces and cuts its end, so a phrase may be only in the text as sent."""
    shown = readable(text)
    for candidate, context in ((shown, len(shown)), (unescape(text), _CONTEXT)) if forms else ():
        for form in forms:
            if found := excerpt(candidate, form, context):
                return found
    return Excerpt(shown, "", "")
