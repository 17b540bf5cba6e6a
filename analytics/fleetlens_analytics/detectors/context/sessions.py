"""Threads that began in an earlier trace of the session."""

from collections.abc import Iterable

import msgspec

from fleetlens_analytics.detectors.context.windows import model_of
from fleetlens_analytics.runs.threads import Thread
from fleetlens_core.model.note import Note

EARLIER_THREADS = "earlier_threads"
"""The kind of note whose value is an `Earlier`."""

TAIL = 8
"""Prompts remembered of each thread, which is most of what its pace rests on."""


class Tail(msgspec.Struct, kw_only=True):
    agent: str
    model: str
    prompts: list[int]


class Earlier(msgspec.Struct):
    tails: list[Tail] = []
    """Of the session's earlier traces, oldest first."""


def carried_prompts(found: list[Thread], notes: Iterable[Note]) -> dict[Thread, list[int]]:
    """The earlier prompt sizes of the thread that carries on the session's conversation.

    That is the first one of its agent and model. A later one is a sub-agent that starts afresh.
    """
    latest = max((n for n in notes if n.kind == EARLIER_THREADS), key=lambda n: n.batch_id, default=None)
    if latest is None:
        return {}
    tails = msgspec.convert(latest.value, Earlier).tails
    carried: dict[Thread, list[int]] = {}
    for thread in found:
        model, agent = model_of(thread.calls[0]), thread.agent
        own = [t for t in tails if t.model == model and (t.agent == agent or not t.agent or not agent)]
        if own:
            carried[thread] = [size for tail in own for size in tail.prompts][-TAIL:]
            tails = [tail for tail in tails if tail not in own]
    return carried
