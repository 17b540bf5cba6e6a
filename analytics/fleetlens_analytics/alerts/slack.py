"""A Slack incoming webhook. Text from spans appears only in `plain_text`, which Slack does not parse."""

from html import escape
from typing import Any

from fleetlens_analytics.alerts.destination import Destination, Request, json_request
from fleetlens_analytics.alerts.wording import Wording
from fleetlens_analytics.incidents.kinds import PROFILES
from fleetlens_core.model.incident_notification import Notification

_LONGEST_HEADER = 150
_LONGEST_SECTION = 3000


def _plain(text: str, longest: int) -> dict[str, Any]:
    escaped = escape(text, quote=False)
    if len(escaped) > longest:
        kept = escaped[: longest - 1]
        whole = kept.rfind("&") <= kept.rfind(";")
        escaped = f"{kept if whole else kept[: kept.rfind('&')]}\N{HORIZONTAL ELLIPSIS}"
    return {"type": "plain_text", "text": escaped, "emoji": False}


class Slack(Destination):
    burst = 1

    def request(self, notification: Notification, wording: Wording, now: int) -> Request:
        links = {"Open the incident": wording.url}
        links |= {f"Example {number}": url for number, url in enumerate(wording.example_urls, 1)}
        sections = [wording.summary, "\n".join(f"{name}: {text}" for name, text in wording.facts.items())]
        if len(wording.headline) > _LONGEST_HEADER:
            sections.insert(0, wording.title)
        linked = " | ".join(f"<{escape(url, quote=False)}|{label}>" for label, url in links.items())
        return json_request(
            {
                # The fallback is parsed as markup, so it holds only our own words.
                "text": f"[{wording.state}] {PROFILES[notification.message.incident.kind].happening}",
                "blocks": [
                    {"type": "header", "text": _plain(wording.headline, _LONGEST_HEADER)},
                    *(
                        {"type": "section", "text": _plain(text, _LONGEST_SECTION)}
                        for text in sections
                        if text
                    ),
                    {"type": "section", "text": {"type": "mrkdwn", "text": linked, "verbatim": True}},
                ],
            }
        )
