"""What a notification says, for every destination."""

import re
import unicodedata
from dataclasses import dataclass

from fleetlens_core.clock import to_datetime
from fleetlens_core.model.incident import Incident, Resolution
from fleetlens_core.model.incident_notification import Event, Notification

_ENDINGS = {
    Resolution.RECOVERED: ("Resolved", "It has stopped, and healthy runs have been seen since."),
    Resolution.ACCEPTED: ("Accepted", "An operator accepted the new level."),
    Resolution.BACKGROUND: ("Background", "It goes on, at a rate that is usual for this agent."),
    Resolution.WITHDRAWN: ("Withdrawn", "Later evidence undid its findings."),
    Resolution.LAPSED: ("Lapsed", "It has stopped, but no healthy run has confirmed a recovery."),
    Resolution.CLOSED: ("Closed", "An operator closed it."),
}
_LONGEST_NOTE = 500
# Receivers pass this text on into chat and e-mail, where these would mention, link or format.
_LIVE = re.compile(r"[<@]|://|\]\(|(?<=www)\.", re.IGNORECASE)
_DEFUSED = {
    "<": "\N{SINGLE LEFT-POINTING ANGLE QUOTATION MARK}",
    "@": "(at)",
    "://": "[:]//",
    "](": "] (",
    ".": "[.]",
}


def inert(text: str, longest: int) -> str:
    """One line with no mention, link, markup or control character, cut to `longest` characters."""
    visible = "".join(" " if unicodedata.category(c)[0] == "C" else c for c in text[: longest + 1])
    line = _LIVE.sub(lambda match: _DEFUSED[match[0]], " ".join(visible.split()))
    return line if len(line) <= longest >= len(text) else f"{line[: longest - 1]}\N{HORIZONTAL ELLIPSIS}"


@dataclass(frozen=True)
class Wording:
    """All text here is inert, and the links are made only of the base URL and ids."""

    state: str
    """Such as "Critical" or "Resolved"."""
    title: str
    summary: str
    facts: dict[str, str]
    url: str
    example_urls: list[str]

    @property
    def headline(self) -> str:
        return f"[{self.state}] {self.title}"


def word(notification: Notification, base: str, excerpt: str = "") -> Wording:
    message = notification.message
    incident = message.incident
    state, outcome = _state(notification)
    facts = {
        "Outcome": outcome,
        "Note": inert(message.note, _LONGEST_NOTE),
        "Affected": inert(_affected(incident), 500),
        "Since": f"{to_datetime(incident.started_at):%Y-%m-%d %H:%M:%S} UTC",
        "Confidence": "High" if incident.sure else "Low: check the examples before acting",
        "Why this severity": ". ".join(incident.reasons),
        "Recurrence": f"Occurrence {incident.occurrence}" if incident.previous_id else "",
        "Note from last time": inert(message.earlier_note, _LONGEST_NOTE),
        "Example step": inert(excerpt, 1000),
    }
    return Wording(
        state=state,
        title=inert(incident.title, 400),
        summary=inert(incident.summary, 1000),
        facts={name: text for name, text in facts.items() if text},
        url=f"{base}/" if notification.event is Event.TEST else f"{base}/incidents/{incident.id}",
        example_urls=[f"{base}/runs/{trace_id}" for trace_id in incident.examples],
    )


def _state(notification: Notification) -> tuple[str, str]:
    incident = notification.message.incident
    match notification.event:
        case Event.OPENED:
            return incident.severity.capitalize(), ""
        case Event.ESCALATED:
            return f"Now {incident.severity}", ""
        case Event.RESOLVED if incident.is_flood and incident.resolution != Resolution.CLOSED:
            return "Resolved", "Each of its incidents has ended, or was sent singly."
        case Event.RESOLVED if incident.standing and incident.resolution == Resolution.RECOVERED:
            return "Resolved", "It is back to what is expected, or was rolled back."
        case Event.RESOLVED:
            return _ENDINGS[Resolution(incident.resolution)]
    return notification.event.capitalize(), ""


def _affected(incident: Incident) -> str:
    impact = incident.impact
    who = ", ".join(incident.agents) or "Several agents"
    if incident.is_flood:
        return f"The agents include {who}" if incident.agents else who
    if incident.provisional and incident.agents != [incident.agent]:
        who = f"service {incident.service}, which runs {who}"
    if impact.sessions is None:
        return who
    text = f"{impact.sessions:,} {'session' if impact.sessions == 1 else 'sessions'} of {who}"
    return f"{text}; ${impact.wasted_usd:,.2f} wasted" if (impact.wasted_usd or 0) >= 0.01 else text
