"""Content that is sent as log events, beside the span that it belongs to."""

from collections.abc import Sequence

from fleetlens_collector.frames import LogEvent
from fleetlens_collector.normalising.texts import Texts
from fleetlens_core.conventions.convention import Fact
from fleetlens_core.conventions.flattened import CHOICE_EVENT, DETAIL_EVENTS, MESSAGE_EVENTS
from fleetlens_core.conventions.genai import GENAI
from fleetlens_core.conventions.messages import parsed

CONTENT_EVENTS = {*MESSAGE_EVENTS, CHOICE_EVENT, *DETAIL_EVENTS}

_DETAILS = (Fact.INPUT, Fact.OUTPUT, Fact.SYSTEM, Fact.TOOL_DEFINITIONS)


def logged_texts(events: Sequence[LogEvent]) -> Texts:
    """From one span's events, in the order sent."""
    texts = Texts()
    distinct = {(event.time, event.name, event.body): event for event in events}
    for event in sorted(distinct.values(), key=lambda event: event.time):
        body = parsed(event.body) if event.body else None
        fields = body if isinstance(body, dict) else {"content": body}
        if event.name in DETAIL_EVENTS:
            for fact in _DETAILS:
                sent = (event.attributes.get(key) for key in GENAI.facts[fact] if isinstance(key, str))
                setattr(texts, fact, next(filter(None, sent), getattr(texts, fact)))
        elif event.name == CHOICE_EVENT:
            if not fields.get("index"):
                texts.received.append(fields.get("content") or fields)
        else:
            # Google's emitters put a whole message, role included, under `content`.
            inner = fields.get("content")
            whole = inner if isinstance(inner, dict) and "parts" in inner else fields
            if whole.get("content") or whole.get("parts") or whole.get("tool_calls"):
                texts.sent.append({"role": MESSAGE_EVENTS[event.name], **whole})
    return texts
