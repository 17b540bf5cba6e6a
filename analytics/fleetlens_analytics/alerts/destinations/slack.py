"""Posts to a Slack incoming webhook.

Text from spans goes only in `plain_text` fields, which Slack does not parse.
"""

from html import escape
from typing import Any

from fleetlens_analytics.alerts.destinations.base import Destination, Request, json_request
from fleetlens_analytics.alerts.wording import AlertText
from fleetlens_analytics.incidents.kinds import INCIDENT_TYPES
from fleetlens_core.model.notification import Notification

# Slack's limits, in characters.
_MAX_HEADER_LENGTH = 150
_MAX_SECTION_LENGTH = 3000


def _plain_text(text: str, max_length: int) -> dict[str, Any]:
    escaped = escape(text, quote=False)
    if len(escaped) > max_length:
        kept = escaped[: max_length - 1]
        ends_inside_entity = kept.rfind("&") > kept.rfind(";")
        escaped = f"{kept[: kept.rfind('&')] if ends_inside_entity else kept}\N{HORIZONTAL ELLIPSIS}"
    return {"type": "plain_text", "text": escaped, "emoji": False}


class Slack(Destination):
    requests_per_second = 1

    def build_request(self, notification: Notification, text: AlertText, now: int) -> Request:
        links = {"Open the incident": text.url}
        links |= {f"Example {number}": url for number, url in enumerate(text.example_urls, 1)}
        sections = [text.summary, "\n".join(f"{label}: {fact}" for label, fact in text.facts.items())]
        if len(text.headline) > _MAX_HEADER_LENGTH:
            sections.insert(0, text.title)
        linked = " | ".join(f"<{escape(url, quote=False)}|{label}>" for label, url in links.items())
        return json_request(
            {
                # Slack parses this fallback text as markup, so it must not contain text from spans.
                "text": f"[{text.state}] {INCIDENT_TYPES[notification.message.incident.kind].title}",
                "blocks": [
                    {"type": "header", "text": _plain_text(text.headline, _MAX_HEADER_LENGTH)},
                    *(
                        {"type": "section", "text": _plain_text(section, _MAX_SECTION_LENGTH)}
                        for section in sections
                        if section
                    ),
                    {"type": "section", "text": {"type": "mrkdwn", "text": linked, "verbatim": True}},
                ],
            }
        )
