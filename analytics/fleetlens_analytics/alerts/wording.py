"""Writes the text of an alert. Every type of destination uses the same text."""

import re
import unicodedata
from collections.abc import Mapping
from dataclasses import dataclass

from fleetlens_core.clock import to_datetime
from fleetlens_core.model.incident import Incident, Resolution
from fleetlens_core.model.notification import Event, Notification
from fleetlens_core.text import plural

_STATE_AND_OUTCOME = {
    Resolution.RECOVERED: ("Resolved", "The problem has stopped, and healthy runs have been seen since."),
    Resolution.ACCEPTED: ("Accepted", "An operator accepted the new level as normal."),
    Resolution.BACKGROUND: (
        "Usual rate",
        "The problem continues, but at a rate that is usual for this agent.",
    ),
    Resolution.WITHDRAWN: (
        "Withdrawn",
        "This was a false alarm: later spans showed that the findings were wrong.",
    ),
    Resolution.LAPSED: (
        "No longer seen",
        "The problem is no longer seen, but no healthy run has confirmed that it is fixed.",
    ),
    Resolution.CLOSED: ("Closed", "An operator closed this incident."),
}
_MAX_NOTE_LENGTH = 500
# Alerts are passed on to chat and e-mail, where these characters would become mentions, links or markup.
_MARKUP = re.compile(r"[<@]|://|\]\(|(?<=www)\.", re.IGNORECASE)
_REPLACEMENTS = {
    "<": "\N{SINGLE LEFT-POINTING ANGLE QUOTATION MARK}",
    "@": "(at)",
    "://": "[:]//",
    "](": "] (",
    ".": "[.]",
}


def sanitise(text: str, max_length: int) -> str:
    """Return the text as one line of limited length, with no mention, link, markup or control character."""
    visible = "".join(" " if unicodedata.category(c)[0] == "C" else c for c in text[: max_length + 1])
    line = _MARKUP.sub(lambda match: _REPLACEMENTS[match[0]], " ".join(visible.split()))
    fits = max(len(line), len(text)) <= max_length
    return line if fits else f"{line[: max_length - 1]}\N{HORIZONTAL ELLIPSIS}"


@dataclass(frozen=True)
class AlertText:
    """Safe to send as it is: text from spans is sanitised, and URLs hold only the base URL and ids."""

    state: str
    """Such as "Critical" or "Resolved"."""
    title: str
    summary: str
    facts: dict[str, str]
    """Short labelled details, such as who is affected and since when."""
    url: str
    example_urls: list[str]

    @property
    def headline(self) -> str:
        return f"[{self.state}] {self.title}"


def alert_text(
    notification: Notification,
    base_url: str,
    excerpt: str = "",
    prompt_diff: str = "",
    explanation: Mapping[str, str] | None = None,
) -> AlertText:
    message = notification.message
    incident = message.incident
    state, outcome = _state_and_outcome(notification)
    facts = {
        "Outcome": outcome,
        "Note": sanitise(message.note, _MAX_NOTE_LENGTH),
        **{label: sanitise(text, _MAX_NOTE_LENGTH) for label, text in (explanation or {}).items()},
        "Affected": sanitise(_affected(incident), 500),
        "Since": f"{to_datetime(incident.started_at):%Y-%m-%d %H:%M:%S} UTC",
        "Confidence": "High" if incident.sure else "Low: check the examples before acting",
        "Why this severity": ". ".join(incident.reasons),
        "Recurrence": f"This has now happened {incident.occurrence} times" if incident.previous_id else "",
        "Note from last time": sanitise(message.earlier_note, _MAX_NOTE_LENGTH),
        "Prompt change": sanitise(prompt_diff, 1000),
        "Example step": sanitise(excerpt, 1000),
    }
    return AlertText(
        state=state,
        title=sanitise(incident.title, 400),
        summary=sanitise(incident.summary, 1000),
        facts={label: text for label, text in facts.items() if text},
        url=f"{base_url}/" if notification.event is Event.TEST else f"{base_url}/incidents/{incident.id}",
        example_urls=[f"{base_url}/runs/{trace_id}" for trace_id in incident.examples],
    )


def _state_and_outcome(notification: Notification) -> tuple[str, str]:
    incident = notification.message.incident
    match notification.event:
        case Event.OPENED:
            return incident.severity.capitalize(), ""
        case Event.ESCALATED if (was := notification.message.replaces) and was.severity == incident.severity:
            return "Now happening", ""
        case Event.ESCALATED:
            return f"Now {incident.severity}", ""
        case Event.RESOLVED if incident.is_flood and incident.resolution != Resolution.CLOSED:
            return "Resolved", "Every incident in this summary has ended, or now has an alert of its own."
        case Event.RESOLVED if incident.standing and incident.resolution == Resolution.RECOVERED:
            return "Resolved", "Things are back to normal, or the change was rolled back."
        case Event.RESOLVED:
            return _STATE_AND_OUTCOME[Resolution(incident.resolution)]
    return notification.event.capitalize(), ""


def _affected(incident: Incident) -> str:
    impact = incident.impact
    who = ", ".join(incident.agents) or "Several agents"
    if incident.is_flood:
        return f"The agents include {who}" if incident.agents else who
    if incident.agent_unknown and incident.agents != [incident.agent]:
        who = f"service {incident.service}, which runs {who}"
    if impact.sessions is None:
        return who
    text = f"{plural(impact.sessions, 'session')} of {who}"
    return f"{text}; ${impact.wasted_usd:,.2f} wasted" if (impact.wasted_usd or 0) >= 0.01 else text
