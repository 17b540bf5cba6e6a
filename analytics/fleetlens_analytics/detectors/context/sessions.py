"""Continues a thread that began in an earlier trace of the same session.

The job in `session_linker.py` sends a run a note with the prompt sizes of those earlier traces.
"""

from collections.abc import Iterable

import msgspec

from fleetlens_analytics.detectors.context.windows import model_of
from fleetlens_analytics.runs.threads import Thread
from fleetlens_core.model.note import Note

EARLIER_THREADS = "earlier_threads"
"""The kind of note whose value is an `EarlierThreads`."""

RECENT_PROMPTS = 8
"""How many of a thread's latest prompts are remembered. The growth estimate depends mostly on these."""


class RecentPrompts(msgspec.Struct, kw_only=True):
    """The sizes of the latest prompts of one thread."""

    agent: str
    model: str
    prompts: list[int]


class EarlierThreads(msgspec.Struct):
    tails: list[RecentPrompts] = []
    """The threads of the session's earlier traces, oldest first."""


def carried_prompts(found: list[Thread], notes: Iterable[Note]) -> dict[Thread, list[int]]:
    """Return the earlier prompt sizes of each thread that continues a conversation of the session.

    Only the first thread with a matching agent and model continues it. A later thread is taken to be a
    sub-agent that starts a new conversation.
    """
    latest = max((n for n in notes if n.kind == EARLIER_THREADS), key=lambda n: n.batch_id, default=None)
    if latest is None:
        return {}
    tails = msgspec.convert(latest.value, EarlierThreads).tails
    carried: dict[Thread, list[int]] = {}
    for thread in found:
        model, agent = model_of(thread.calls[0]), thread.agent
        own = [t for t in tails if t.model == model and (t.agent == agent or not t.agent or not agent)]
        if own:
            carried[thread] = [size for tail in own for size in tail.prompts][-RECENT_PROMPTS:]
            tails = [tail for tail in tails if tail not in own]
    return carried
