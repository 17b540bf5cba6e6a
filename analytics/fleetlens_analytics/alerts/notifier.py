"""The job that delivers each queued notification at least once."""

import copy
import logging
import time
from collections.abc import Iterable, Sequence
from functools import partial
from typing import NamedTuple

import msgspec

from fleetlens_analytics.alerts.delivery_queue import GIVE_UP_AFTER, DeliveryQueue, open_queues
from fleetlens_analytics.alerts.excerpt import excerpt, prompt_diff
from fleetlens_analytics.alerts.explainer import Explainer
from fleetlens_analytics.alerts.links import base_url
from fleetlens_analytics.alerts.wording import AlertText, alert_text
from fleetlens_analytics.incidents.actions import apply_actions, read_actions, silenced_until
from fleetlens_core.clock import MINUTE
from fleetlens_core.metrics import report_lag
from fleetlens_core.model.notification import DeliveryAttempt, DeliveryState, Event, Notification
from fleetlens_core.queries import delivery_attempts, incidents, notifications, silences
from fleetlens_core.settings import Settings
from fleetlens_core.store import Store, Values
from fleetlens_core.store.feeds import TableFeed
from fleetlens_core.store.fence import fence_of

_LOG = logging.getLogger(__name__)

# One read returns only part of a long backlog, so the table is read again even if it has not changed.
_REREAD_EVERY = MINUTE
# Until a delivery is stored, the next leader would repeat it. So a tick waits a moment for its replies.
_WAIT_FOR_REPLIES_SECONDS = 0.25
_WAIT_AT_FINISH_SECONDS = 5.0
_EVENTS_MUTED_BY_SILENCES = (Event.OPENED, Event.ESCALATED)
# A row's version is this number plus its attempts, and the row with the highest version wins. So if two
# copies of the notifier overlap, a delivered notification stays delivered whichever of them writes last.
_VERSION_BASE = {
    DeliveryState.PENDING: 0,
    DeliveryState.FAILED: 1 << 32,
    DeliveryState.CANCELLED: 1 << 32,
    DeliveryState.DELIVERED: 2 << 32,
}


class Notifier:
    """Reads pending notifications and silences. Writes each notification's state and delivery attempts.

    Holds in memory one queue for each destination, the results that have not been stored yet, and the
    explanations of new incidents.
    The constructor reads the destinations' secrets, so that a missing secret stops Fleetlens from starting.
    """

    name = "notifier"
    interval = 0.5

    def __init__(self, settings: Settings, store: Store) -> None:
        self._settings = settings
        self._store = store
        self._feed = TableFeed(store, notifications.TABLE, silences.TABLE)
        self._queues = open_queues(settings.alerts, store.clock, fence_of(store))
        self._explainer = Explainer(settings, store)
        self._unsaved: dict[str, tuple[Notification, DeliveryAttempt]] = {}
        self._has_read = False
        self._reread_at: int | None = None

    @property
    def busy(self) -> bool:
        """True while a request or an explanation is in progress."""
        return self._explainer.busy or any(queue.busy for queue in self._queues.values())

    def tick(self) -> bool:
        if not self._queues:
            return False
        now = self._store.clock.now()
        try:
            self._save_results()
            self._read_pending(now)
        finally:  # notifications that are already in memory are sent even if ClickHouse has just failed
            sending = [
                queue
                for queue in self._queues.values()
                if queue.send_due(now, partial(self._text, queue.destination.settings.include_content))
            ]
            oldest = min(filter(None, (queue.waiting_since for queue in self._queues.values())), default=None)
            report_lag(self.name, self._store.clock, oldest)
        if sending:
            self._save_replies(sending, _WAIT_FOR_REPLIES_SECONDS)
        self._explainer.prepare()
        return False

    def finish(self) -> None:
        """Store the results of the requests in progress, so that the next notifier does not repeat them."""
        for queue in self._queues.values():
            queue.disable()
        self._save_replies(self._queues.values(), _WAIT_AT_FINISH_SECONDS)

    def _save_replies(self, queues: Iterable[DeliveryQueue], wait_seconds: float) -> None:
        deadline = time.monotonic() + wait_seconds
        for queue in queues:
            queue.wait(deadline)
        self._save_results()

    def _save_results(self) -> None:
        for queue in self._queues.values():
            self._unsaved.update((each.id, (each, attempt)) for each, attempt in queue.take_results())
        results = self._unsaved.values()
        self._save([each for each, _ in results], [attempt for _, attempt in results])
        self._unsaved = {}

    def _read_pending(self, now: int) -> None:
        if not self._has_read:
            self._resume_resending(now)
        if not (self._feed.poll() or (self._reread_at is not None and now >= self._reread_at)):
            return
        pending = notifications.pending(self._store)
        silenced = silenced_notifications(self._store, pending)
        for name, queue in self._queues.items():
            queue.set_pending((each for each in pending if each.destination == name), silenced)
        self._cancel([each for each in pending if each.id in silenced and silenced[each.id].incident_ended])
        self._give_up([each for each in pending if each.destination not in self._queues], now)
        reread_at = min([now + _REREAD_EVERY, *(each.until for each in silenced.values())])
        self._has_read, self._reread_at = True, reread_at if pending else None
        self._feed.commit()

    def _resume_resending(self, now: int) -> None:
        if names := [name for name, queue in self._queues.items() if queue.destination.needs_resending]:
            for notification in notifications.still_firing(self._store, names):
                self._queues[notification.destination].schedule_resend(notification, now)

    def _cancel(self, outdated: list[Notification]) -> None:
        """Cancel silenced notifications whose incidents have ended.

        The incident's resolution is still sent, because an attempt that timed out may have opened an alert.
        """
        self._save([msgspec.structs.replace(each, state=DeliveryState.CANCELLED) for each in outdated], [])

    def _give_up(self, without_destination: list[Notification], now: int) -> None:
        """Fail old notifications whose destination is not in the settings.

        Recent ones are left alone: during a rollout, another copy of the notifier may have that destination.
        """
        old = [each for each in without_destination if now - each.created_at >= GIVE_UP_AFTER]
        error = "the destination is no longer in the settings"
        self._save(
            [msgspec.structs.replace(each, state=DeliveryState.FAILED) for each in old],
            [DeliveryAttempt(notification_id=each.id, attempted_at=now, error=error) for each in old],
        )

    def _save(self, changed: Sequence[Notification], attempts: Sequence[DeliveryAttempt]) -> None:
        for notification in changed:
            notification.version = _VERSION_BASE[notification.state] + notification.attempts
        delivery_attempts.insert(self._store, attempts)
        notifications.insert(self._store, changed)

    def _text(self, include_content: bool, notification: Notification) -> AlertText:
        incident = notification.message.incident
        try:
            content = excerpt(self._store, incident, self._settings) if include_content else ""
            diff = prompt_diff(self._store, incident) if include_content else ""
        except Exception as error:  # whatever is wrong with the span, the alert must still go out
            _LOG.warning("Sending an alert without its excerpt: %r", error)
            content = diff = ""
        explanation = self._explainer.facts(notification, include_content=include_content)
        return alert_text(notification, base_url(self._settings), content, diff, explanation)


class Silenced(NamedTuple):
    until: int
    incident_ended: bool
    """If True, the notification is out of date and must never be sent."""


def silenced_notifications(
    store: Store, candidates: Sequence[Notification], limits: Values = None
) -> dict[str, Silenced]:
    """Return, by id, the pending notifications that a silence holds back.

    A silence holds back an opening or an escalation, and any acknowledgement that is queued behind one.
    It never holds back a resolution.
    """
    pending = [each for each in candidates if each.state is DeliveryState.PENDING]
    incident_ids = {each.incident_id for each in pending if each.event in _EVENTS_MUTED_BY_SILENCES}
    if not (incident_ids and (active := silences.active(store, limits=limits))):
        return {}
    # A notification is stored before its incident. Until the incident's row exists, use the message's copy.
    current = {each.incident_id: copy.copy(each.message.incident) for each in pending}
    current |= {incident.id: incident for incident in incidents.by_ids(store, incident_ids, limits)}
    actions = read_actions(store, incident_ids, limits)
    by_incident: dict[str, Silenced] = {}
    for incident in (current[incident_id] for incident_id in incident_ids):
        apply_actions(incident, actions.get(incident.id, ()))
        if until := silenced_until(incident, active):
            by_incident[incident.id] = Silenced(until, incident_ended=incident.ended_at is not None)

    found: dict[str, Silenced] = {}
    blocked = set()
    for each in sorted(pending, key=lambda each: each.sequence):
        key = each.incident_id, each.destination
        if each.incident_id in by_incident and each.event in _EVENTS_MUTED_BY_SILENCES:
            blocked.add(key)
        if key in blocked and each.event is not Event.RESOLVED:
            found[each.id] = by_incident[each.incident_id]
    return found
