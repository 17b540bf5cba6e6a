"""Orders, paces and retries the notifications of one destination.

Each queue sends on its own thread, so a destination that hangs does not delay the others. That thread only
makes HTTP requests. All other methods are called from the tick of the job that owns the queue.
"""

import logging
import random
import threading
import time
from collections import deque
from collections.abc import Callable, Container, Iterable, Sequence
from dataclasses import dataclass

import httpx
import msgspec
from prometheus_client import Counter

from fleetlens_analytics.alerts.destinations import open_destination
from fleetlens_analytics.alerts.destinations.base import Destination
from fleetlens_analytics.alerts.http_client import HttpClient, Reply
from fleetlens_analytics.alerts.wording import AlertText
from fleetlens_core.clock import DAY, HOUR, MINUTE, SECOND, Clock
from fleetlens_core.model.notification import DeliveryAttempt, DeliveryState, Event, Notification
from fleetlens_core.settings.alerts import AlertSettings
from fleetlens_core.store.errors import FencedError
from fleetlens_core.store.fence import ALWAYS_OPEN, Fence

_LOG = logging.getLogger(__name__)
_ATTEMPTS = Counter(
    "fleetlens_delivery_attempts", "Requests to alert destinations.", ["destination", "result"]
)

GIVE_UP_AFTER = 3 * DAY
"""Longer than a weekend, so that somebody has the chance to fix the destination."""

_FIRST_RETRY_DELAY = 2 * SECOND
_MAX_RETRY_DELAY = 5 * MINUTE  # a destination that comes back gets its alerts within this time
_MAX_RETRY_AFTER = HOUR  # the longest Retry-After header that is obeyed
_RESEND_EVERY = MINUTE
_RESEND_RESOLUTION_FOR = 5 * MINUTE


@dataclass(frozen=True)
class _Result:
    notification: Notification
    sent_at: int
    reply: Reply


class DeliveryQueue:
    """On each tick, the owner stores `take_results`, then calls `set_pending`, then calls `send_due`.

    Nothing is sent while `fence` is not open, because another replica may be sending the same notifications.
    """

    def __init__(self, name: str, destination: Destination, clock: Clock, fence: Fence = ALWAYS_OPEN) -> None:
        self._fence = fence
        self.destination = destination
        self._name = name
        self._clock = clock
        self._client: HttpClient | None = None
        self._thread: threading.Thread | None = None
        self._results: deque[_Result] = deque()
        self._pending: dict[str, Notification] = {}
        self._unsilenced_at: dict[str, int | None] = {}
        """By id, when a notification's silence ended, or None while the silence lasts."""
        self._resends: dict[str, tuple[Notification, int]] = {}
        """By incident id, the last delivered notification and when to send it again."""
        self._paused_until = 0
        self._disabled = False

    @property
    def busy(self) -> bool:
        return self._thread is not None and self._thread.is_alive()

    @property
    def waiting_since(self) -> int | None:
        """When the oldest pending notification became ready to send."""
        return min(map(self._ready_since, self._pending.values()), default=None)

    def set_pending(self, pending: Iterable[Notification], silenced: Container[str] = ()) -> None:
        """Replace the pending notifications. They must be in order, and reflect every result taken so far.

        Notifications whose ids are in `silenced` are not sent. Their `GIVE_UP_AFTER` restarts afterwards.
        """
        everything, now = list(pending), self._clock.now()
        self._pending = {each.id: each for each in everything if each.id not in silenced}
        self._unsilenced_at = {
            each.id: None if each.id in silenced else (self._unsilenced_at.get(each.id) or now)
            for each in everything
            if each.id in silenced or each.id in self._unsilenced_at
        }

    def schedule_resend(self, notification: Notification, due: int) -> None:
        """Send a delivered notification again at `due`, if the destination needs that."""
        if self.destination.needs_resending:
            self._resends[notification.incident_id] = notification, due

    def cancel_resend(self, incident_id: str) -> None:
        self._resends.pop(incident_id, None)

    def send_due(self, now: int, text_for: Callable[[Notification], AlertText]) -> bool:
        """Start sending the notifications that are due, without waiting. Return True if there are any."""
        if (
            self.busy
            or self._results
            or self._disabled
            or now < self._paused_until
            or not self._fence.is_open
        ):
            return False
        per_second = self.destination.requests_per_second
        if to_send := [(each, text_for(each)) for each in self._due(now)[:per_second]]:
            self._paused_until = now + SECOND * len(to_send) // per_second
            self._thread = threading.Thread(target=self._send, args=(to_send,), name=self._name, daemon=True)
            self._thread.start()
        return bool(to_send)

    def wait(self, deadline: float) -> None:
        """Wait for the requests in progress, at most until `deadline`, a `time.monotonic` value."""
        if self._thread:
            self._thread.join(max(0.0, deadline - time.monotonic()))

    def disable(self) -> None:
        """Start no more requests."""
        self._disabled = True

    def take_results(self) -> list[tuple[Notification, DeliveryAttempt]]:
        """Return the new attempts, each with its updated notification. Resends are left out."""
        attempts = []
        while self._results:
            result = self._results.popleft()
            notification = result.notification
            _ATTEMPTS.labels(self._name, "failed" if result.reply.error else "delivered").inc()
            self._pause_if_asked(result)
            if notification.state is DeliveryState.PENDING:
                attempts.append(self._record_attempt(result))
            elif (
                notification.event is Event.RESOLVED
                and result.sent_at - notification.created_at >= _RESEND_RESOLUTION_FOR
            ):
                self._resends.pop(notification.incident_id, None)
            else:
                self.schedule_resend(notification, result.sent_at + _RESEND_EVERY)
        return attempts

    def _ready_since(self, notification: Notification) -> int:
        return self._unsilenced_at.get(notification.id) or notification.created_at

    def _due(self, now: int) -> list[Notification]:
        """Return the next notification of each incident, and then the resends.

        Those with the fewest attempts go first, so that one which keeps failing does not block the others.
        """
        next_by_incident: dict[str, Notification] = {}
        for notification in self._pending.values():
            next_by_incident.setdefault(notification.incident_id, notification)
        ready = [each for each in next_by_incident.values() if each.next_attempt_at <= now]
        resends = [
            each
            for each, due in sorted(self._resends.values(), key=lambda resend: resend[1])
            if due <= now and each.incident_id not in next_by_incident
        ]
        return sorted(ready, key=lambda each: each.attempts) + resends

    def _send(self, to_send: Sequence[tuple[Notification, AlertText]]) -> None:
        """Send in order, on the queue's thread, and stop at the first failure."""
        for notification, text in to_send:
            now = self._clock.now()
            try:
                self._client = self._client or HttpClient(fence=self._fence)
                reply = self.destination.send(self._client, notification, text, now)
            except FencedError:  # the destination got nothing, so this is no attempt
                return
            except Exception as error:  # counts as a failed attempt, so that it is shown and retried later
                reply = Reply(error=f"the request could not be made: {type(error).__name__}")
            self._results.append(_Result(notification, now, reply))
            if reply.error or self._disabled:
                return

    def _pause_if_asked(self, result: _Result) -> None:
        """Obey the replies that apply to the whole destination: 410, 429 and a Retry-After header."""
        reply = result.reply
        if reply.status_code == httpx.codes.GONE:
            self._disabled = True
            _LOG.error(
                "Destination %s answered 410 Gone. It is disabled until Fleetlens restarts.", self._name
            )
        elif reply.retry_after is not None:
            self._paused_until = self._clock.now() + min(reply.retry_after, _MAX_RETRY_AFTER)
        elif reply.status_code == httpx.codes.TOO_MANY_REQUESTS:
            self._paused_until = self._clock.now() + _retry_delay(result.notification.attempts + 1)

    def _record_attempt(self, result: _Result) -> tuple[Notification, DeliveryAttempt]:
        reply, now = result.reply, self._clock.now()
        notification = msgspec.structs.replace(result.notification, attempts=result.notification.attempts + 1)
        if not reply.error:
            notification.state = DeliveryState.DELIVERED
            self.schedule_resend(notification, result.sent_at + _RESEND_EVERY)
        elif (
            reply.status_code in self.destination.no_retry_statuses
            or now - self._ready_since(notification) >= GIVE_UP_AFTER
        ):
            notification.state = DeliveryState.FAILED
            self._resends.pop(notification.incident_id, None)
            _LOG.error("Gave up on %s for destination %s: %s", notification.id, self._name, reply.error)
        else:
            notification.next_attempt_at = max(self._paused_until, now + _retry_delay(notification.attempts))
            if notification.attempts == 1:
                _LOG.warning("Will retry %s for destination %s: %s", notification.id, self._name, reply.error)
        if notification.state is not DeliveryState.PENDING:
            self._pending.pop(notification.id, None)
        elif notification.id in self._pending:
            self._pending[notification.id] = notification
        attempt = DeliveryAttempt(
            notification_id=notification.id,
            attempted_at=result.sent_at,
            status_code=reply.status_code,
            error=reply.error,
        )
        return notification, attempt


def open_queues(
    settings: AlertSettings, clock: Clock, fence: Fence = ALWAYS_OPEN
) -> dict[str, DeliveryQueue]:
    """Return an empty queue for each destination, by name."""
    return {
        name: DeliveryQueue(name, open_destination(name, destination), clock, fence)
        for name, destination in settings.named_destinations().items()
    }


def _retry_delay(attempts: int) -> int:
    """Back off exponentially. The jitter spreads out the retries when a destination comes back."""
    return int(min(_FIRST_RETRY_DELAY << min(attempts - 1, 20), _MAX_RETRY_DELAY) * random.uniform(0.75, 1))
