"""One destination's queue. Requests go out on a thread of its own, so a dead one delays no other.

The thread only speaks HTTP. Everything else happens in the notifier's tick.
"""

import logging
import random
import threading
from collections import deque
from collections.abc import Callable, Container, Iterable, Sequence
from dataclasses import dataclass

import httpx
import msgspec
from prometheus_client import Counter

from fleetlens_analytics.alerts.deliveries import GIVE_UP_AFTER
from fleetlens_analytics.alerts.destination import Destination
from fleetlens_analytics.alerts.sending import Client, Reply, send
from fleetlens_analytics.alerts.wording import Wording
from fleetlens_core.clock import HOUR, MINUTE, SECOND, Clock
from fleetlens_core.model.incident_notification import Attempt, DeliveryState, Event, Notification

_LOG = logging.getLogger(__name__)
_ATTEMPTS = Counter(
    "fleetlens_delivery_attempts", "Requests to alert destinations.", ["destination", "result"]
)

_FIRST_WAIT = 2 * SECOND
_LONGEST_WAIT = 5 * MINUTE  # a receiver that comes back hears of an outage within this
_LONGEST_RETRY_AFTER = HOUR
_REPEAT_EVERY = MINUTE
_REPEAT_RESOLVED_FOR = 5 * MINUTE


@dataclass(frozen=True)
class _Sent:
    notification: Notification
    at: int
    reply: Reply


class Lane:
    def __init__(self, name: str, destination: Destination, clock: Clock) -> None:
        self.destination = destination
        self._name = name
        self._clock = clock
        self._client: Client | None = None
        self._thread: threading.Thread | None = None
        self._sent: deque[_Sent] = deque()
        self._waiting: dict[str, Notification] = {}
        self._resumed_at: dict[str, int | None] = {}
        """When the silence on each notification ended. None while it lasts."""
        self._repeats: dict[str, tuple[Notification, int]] = {}
        self._not_before = 0
        self._gone = False

    @property
    def busy(self) -> bool:
        return self._thread is not None and self._thread.is_alive()

    @property
    def oldest(self) -> int | None:
        return min(map(self._waiting_since, self._waiting.values()), default=None)

    def _waiting_since(self, notification: Notification) -> int:
        return self._resumed_at.get(notification.id) or notification.created_at

    def hold(self, pending: Iterable[Notification], silenced: Container[str] = ()) -> None:
        """Take the outbox's word for what is waiting. It must be in order, and know of every attempt.

        Notifications whose ids are in `silenced` are not sent, and their time to retry starts afresh.
        """
        everything, now = list(pending), self._clock.now()
        self._waiting = {each.id: each for each in everything if each.id not in silenced}
        self._resumed_at = {
            each.id: self._resumed_at.get(each.id) or now if each.id in self._waiting else None
            for each in everything
            if each.id in silenced or each.id in self._resumed_at
        }

    def keep_telling(self, notification: Notification, due: int) -> None:
        if self.destination.repeats:
            self._repeats[notification.incident_id] = notification, due

    def start(self, now: int, word: Callable[[Notification], Wording]) -> None:
        if self.busy or self._sent or self._gone or now < self._not_before:
            return
        if batch := [(each, word(each)) for each in self._due(now)[: self.destination.burst]]:
            self._not_before = now + SECOND * len(batch) // self.destination.burst
            self._thread = threading.Thread(target=self._send, args=(batch,), name=self._name, daemon=True)
            self._thread.start()

    def collect(self) -> list[tuple[Notification, Attempt]]:
        """What has been tried since the last call. Repeats of a delivered notification are left out."""
        results = []
        while self._sent:
            sent = self._sent.popleft()
            _ATTEMPTS.labels(self._name, "failed" if sent.reply.error else "delivered").inc()
            self._heed(sent)
            if sent.notification.state is DeliveryState.PENDING:
                results.append(self._settle(sent))
            elif sent.notification.event is Event.RESOLVED and (
                sent.at - sent.notification.created_at >= _REPEAT_RESOLVED_FOR
            ):
                self._repeats.pop(sent.notification.incident_id, None)
            else:
                self.keep_telling(sent.notification, sent.at + _REPEAT_EVERY)
        return results

    def _due(self, now: int) -> list[Notification]:
        """An incident's notifications go in order. Across incidents, one that keeps failing goes last."""
        first: dict[str, Notification] = {}
        for each in self._waiting.values():
            first.setdefault(each.incident_id, each)
        fresh = sorted(
            (e for e in first.values() if e.next_attempt_at <= now), key=lambda each: each.attempts
        )
        again = sorted(self._repeats.values(), key=lambda repeat: repeat[1])
        return fresh + [each for each, due in again if due <= now and each.incident_id not in first]

    def _send(self, batch: Sequence[tuple[Notification, Wording]]) -> None:
        for notification, wording in batch:
            now = self._clock.now()
            try:
                self._client = self._client or Client()
                request = self.destination.request(notification, wording, now)
                reply = send(self._client, self.destination, request, now)
            except Exception as error:  # recorded as an attempt, so that it is seen and backs off
                reply = Reply(error=f"the request could not be made: {type(error).__name__}")
            self._sent.append(_Sent(notification, now, reply))
            if reply.error:
                return

    def _heed(self, sent: _Sent) -> None:
        """Obey the replies that speak for the whole destination."""
        reply = sent.reply
        if reply.status_code == httpx.codes.GONE:
            self._gone = True
            _LOG.error("Destination %s answered 410 Gone, and is disabled until a restart.", self._name)
        elif reply.retry_after is not None:
            self._not_before = self._clock.now() + min(reply.retry_after, _LONGEST_RETRY_AFTER)
        elif reply.status_code == httpx.codes.TOO_MANY_REQUESTS:
            self._not_before = self._clock.now() + _back_off(sent.notification.attempts + 1)

    def _settle(self, sent: _Sent) -> tuple[Notification, Attempt]:
        reply, now = sent.reply, self._clock.now()
        notification = msgspec.structs.replace(sent.notification, attempts=sent.notification.attempts + 1)
        if not reply.error:
            notification.state = DeliveryState.DELIVERED
            self.keep_telling(notification, sent.at + _REPEAT_EVERY)
        elif (
            reply.status_code in self.destination.final_statuses
            or now - self._waiting_since(notification) >= GIVE_UP_AFTER
        ):
            notification.state = DeliveryState.FAILED
            self._repeats.pop(notification.incident_id, None)
            _LOG.error("Gave up on %s for destination %s: %s", notification.id, self._name, reply.error)
        else:
            notification.next_attempt_at = max(self._not_before, now + _back_off(notification.attempts))
            if notification.attempts == 1:
                _LOG.warning("Will retry %s for destination %s: %s", notification.id, self._name, reply.error)
        if notification.state is not DeliveryState.PENDING:
            self._waiting.pop(notification.id, None)
        elif notification.id in self._waiting:
            self._waiting[notification.id] = notification
        attempt = Attempt(
            notification_id=notification.id,
            attempted_at=sent.at,
            status_code=reply.status_code,
            error=reply.error,
        )
        return notification, attempt


def _back_off(attempts: int) -> int:
    """Doubles, with jitter so that a receiver which comes back is not met by everything at once."""
    return int(min(_FIRST_WAIT << min(attempts - 1, 20), _LONGEST_WAIT) * random.uniform(0.75, 1))
