"""Routes for the conversation of a run or of a session."""

from typing import Annotated

from fastapi import APIRouter, Query

from fleetlens_api.dependencies import SettingsDep, StoreDep
from fleetlens_api.models.base import Text, TraceId
from fleetlens_api.models.search import SessionTranscript, Transcript
from fleetlens_api.services import transcripts

router = APIRouter(tags=["runs"])


@router.get("/runs/{trace_id}/transcript")
def get_transcript(store: StoreDep, settings: SettingsDep, trace_id: TraceId) -> Transcript:
    """Get a run's conversation: each message, tool call, result and error once, in order.

    If the run's spans are no longer stored, a 404 gives the reason.
    """
    return transcripts.get_transcript(store, settings, trace_id)


@router.get("/sessions/transcript")
def get_session_transcript(
    store: StoreDep,
    settings: SettingsDep,
    session_id: Text,
    offset: Annotated[int, Query(ge=0, description="The `next_offset` value of the previous page.")] = 0,
) -> SessionTranscript:
    """Get a session as one conversation, up to 20 runs at a time."""
    return transcripts.get_session_transcript(store, settings, session_id, offset=offset)
