"""Sends alerts about Fleetlens's own faults to the alert destinations.

These alerts bypass the incidents job, the outbox and the notifier, because any of those may be broken.
All stalled jobs share one alert, and so does all damage, so that an outage alerts people only once.
"""

import dataclasses
import secrets
from collections.abc import Callable
from itertools import product

import msgspec

from fleetlens_analytics.alerts.delivery_queue import open_queues
from fleetlens_analytics.alerts.links import base_url
from fleetlens_analytics.alerts.wording import AlertText, alert_text
from fleetlens_analytics.health import stalls
from fleetlens_analytics.health.own_alerts import OwnAlerts
from fleetlens_analytics.health.repair import describe_damage
from fleetlens_analytics.health.reporter import DAMAGE_ALERT_LASTS, Reporter
from fleetlens_analytics.incidents.actions import silenced_until
from fleetlens_analytics.incidents.kinds import INCIDENT_TYPES
from fleetlens_analytics.incidents.outbox import accepts_kind_and_severity
from fleetlens_analytics.leases.keeper import LeaseKeeper
from fleetlens_core.clock import MINUTE, SECOND, Clock, nanoseconds
from fleetlens_core.model.health import Stall
from fleetlens_core.model.incident import Incident, IncidentStatus, Resolution, Severity, stable_id
from fleetlens_core.model.kinds import Kind
from fleetlens_core.model.notification import AlertLabels, DeliveryState, Event, Message, Notification
from fleetlens_core.settings import Settings

# If the whole process was paused, every job looks stalled for a moment. So a fault must last this long.
_CONFIRM_AFTER = 5 * SECOND
_WAIT_FOR_REPAIR = MINUTE
_MAX_STALLS_LISTED = 8
_MAX_NOTIFICATIONS = 1000
_OUTCOMES = {
    Kind.PIPELINE_FAULT: "Every job is working again.",
    Kind.DATA_DAMAGED: "No more damage has been found for an hour. Any data that was lost has not come back.",
}


@dataclasses.dataclass(frozen=True)
class _Fault:
    severity: Severity
    summary: str
    reason: str
    started_at: int


class Watchdog:
    """Reads this process's stalled jobs and the reporter's snapshot. It never uses the store itself.

    Holds in memory the notifications of its open alerts, which `OwnAlerts` stores.

    The leader sends the alerts, even after its lease has run out. `own_alerts` returns that job while this
    process leads. `should_lead` returns True if it is the one to lead, whether or not it does yet.
    """

    name = "watchdog"
    interval = 1.0

    def __init__(
        self,
        settings: Settings,
        clock: Clock,
        reporter: Reporter,
        own_stalls: Callable[[], list[Stall]],
        own_alerts: Callable[[], OwnAlerts | None],
        should_lead: Callable[[], bool],
    ) -> None:
        self._clock = clock
        self._reporter = reporter
        self._own_stalls = own_stalls
        self._own_alerts, self._should_lead = own_alerts, should_lead
        self._leading: OwnAlerts | None = None
        self._base_url = base_url(settings)
        self._stalled_after = nanoseconds(settings.health.stalled_after)
        self._queues = open_queues(settings.alerts, clock)
        self._notifications: list[Notification] = []
        """Oldest first. An alert's notifications stay here until its resolution has been sent."""
        self._restored = False
        self._handed_over: set[str] = set()
        self._stalled_since: int | None = None
        self._last_stalled_at = 0
        self._lapsed_since: int | None = None

    @property
    def busy(self) -> bool:
        """True while a request is in progress."""
        return any(queue.busy for queue in self._queues.values())

    def tick(self) -> bool:
        now = self._clock.now()
        self._apply_delivery_results()
        self._follow_lead(now)
        if self._may_have_been_replaced(now):
            return False
        self._check_stalls(now)
        self._check_damage(now)
        sendable = [
            each
            for each in self._notifications
            if each.state is DeliveryState.PENDING
            and (each.event is Event.RESOLVED or not self._is_silenced(each.message.incident, now))
        ]
        for name, queue in self._queues.items():
            queue.set_pending(each for each in sendable if each.destination == name)
            queue.send_due(now, self._text)
        if self._leading and self._restored:
            self._leading.current = list(self._notifications)
        return False

    def _follow_lead(self, now: int) -> None:
        """Leave the stored alerts to the next leader, or take over those of the last one."""
        if (leading := self._own_alerts()) is not self._leading:
            # An alert that was never stored stays, because no other replica could resolve it.
            stored = self._leading.stored if self._leading else None
            self._handed_over = {each.incident_id for each in stored or ()}
            self._notifications = [
                each for each in self._notifications if each.incident_id not in self._handed_over
            ]
            self._leading, self._restored, self._stalled_since = leading, False, None
        if not self._restored:  # at every tick, because a request in flight schedules its own resend
            for queue, alert_id in product(self._queues.values(), self._handed_over):
                queue.cancel_resend(alert_id)
        if self._restored or not leading or leading.stored is None:
            return
        known = {each.id for each in self._notifications}
        stored = [
            each for each in leading.stored if each.destination in self._queues and each.id not in known
        ]
        self._notifications, self._restored = stored + self._notifications, True
        # After a restart, a job that is still broken takes this long to count as stalled again. Until then,
        # act as if it were stalled, so that an open alert is not resolved by mistake.
        self._last_stalled_at = now + self._stalled_after
        for each in stored:
            if each.state is DeliveryState.DELIVERED:
                self._queues[each.destination].schedule_resend(each, now)

    def _may_have_been_replaced(self, now: int) -> bool:
        """Return True if the lease has only just run out, as it has when a paused process wakes.

        Such a process soon learns that another leads. If it does not, then ClickHouse does not answer, and
        that is this job's to report.
        """
        if self._leading is None or self._leading.fence.is_open:
            self._lapsed_since = None
            return False
        self._lapsed_since = self._lapsed_since or now
        return now - self._lapsed_since < _CONFIRM_AFTER

    def _apply_delivery_results(self) -> None:
        updated = {each.id: each for queue in self._queues.values() for each, _ in queue.take_results()}
        current = [updated.get(each.id, each) for each in self._notifications]
        finished = {
            (each.incident_id, each.destination)
            for each in current
            if each.event is Event.RESOLVED and each.state is not DeliveryState.PENDING
        }
        remaining = [each for each in current if (each.incident_id, each.destination) not in finished]
        self._notifications = remaining[-_MAX_NOTIFICATIONS:]

    def _check_stalls(self, now: int) -> None:
        own = self._own_stalls()
        # If no lease can be written then nobody leads, and the replica that should lead reports that.
        is_sender = self._leading or (
            self._should_lead() and any(each.job == LeaseKeeper.name for each in own)
        )
        found = [*own, *self._reporter.snapshot.other_stalls] if is_sender else []
        if not found:
            self._stalled_since = None
            if now - self._last_stalled_at >= self._stalled_after:  # wait, so that a flapping job alerts once
                self._resolve(Kind.PIPELINE_FAULT, Resolution.RECOVERED, now)
            return
        self._stalled_since, self._last_stalled_at = self._stalled_since or now, now
        if now - self._stalled_since < _CONFIRM_AFTER:
            return
        found.sort(key=lambda stall: (not stall.stops_alerts, -stall.seconds))
        lines = [stalls.describe(stall) for stall in found[:_MAX_STALLS_LISTED]]
        if len(found) > _MAX_STALLS_LISTED:
            lines.append(f"{len(found) - _MAX_STALLS_LISTED} more are stalled.")
        if not self._reporter.store_works:
            lines.insert(0, "ClickHouse does not answer, or refuses writes.")
        critical = found[0].stops_alerts
        fault = _Fault(
            severity=Severity.CRITICAL if critical else Severity.WARNING,
            summary=" ".join([*lines, "See Fleetlens's log for the cause."]),
            reason="Problems in your agents may go unreported" if critical else "Other alerts are still sent",
            started_at=now - int(max(stall.seconds for stall in found) * SECOND),
        )
        self._open_or_escalate(Kind.PIPELINE_FAULT, fault, now)

    def _check_damage(self, now: int) -> None:
        places = self._reporter.snapshot.recent_damage if self._leading else []
        if self._leading and not (self._restored and self._reporter.has_snapshot):
            return
        if not any(now - each.last_found < DAMAGE_ALERT_LASTS for each in places):
            self._resolve(Kind.DATA_DAMAGED, Resolution.LAPSED, now)
            return
        first_found = min(each.first_found for each in places)
        # Give the repair a moment, so that the alert can say how much was rebuilt.
        if now - first_found >= (_CONFIRM_AFTER if all(p.repaired for p in places) else _WAIT_FOR_REPAIR):
            fault = _Fault(
                severity=Severity.WARNING,
                summary=" ".join(map(describe_damage, places)),
                reason="Fleetlens is still working, but a disk may be failing",
                started_at=first_found,
            )
            self._open_or_escalate(Kind.DATA_DAMAGED, fault, now)

    def _open_alerts(self, kind: Kind) -> dict[tuple[str, str], Notification]:
        """Return the last notification of each open alert of this kind, by alert id and destination."""
        own = [each for each in self._notifications if each.message.incident.kind is kind]
        last = {(each.incident_id, each.destination): each for each in own}
        return {key: each for key, each in last.items() if each.event is not Event.RESOLVED}

    def _open_or_escalate(self, kind: Kind, fault: _Fault, now: int) -> None:
        already_open = self._open_alerts(kind)
        starts = [each.message.incident.started_at for each in already_open.values()]
        alert = Incident(
            id=next(iter(already_open))[0] if already_open else secrets.token_hex(16),
            kind=kind,
            cause="",
            sequence=1,
            title=INCIDENT_TYPES[kind].title,
            summary=fault.summary,
            severity=fault.severity,
            reasons=[fault.reason],
            started_at=min(starts, default=fault.started_at),
            opened_at=now,
        )
        if self._is_silenced(alert, now):
            return
        for name, queue in self._queues.items():
            last = already_open.get((alert.id, name))
            # Filters on agents and environments are ignored, because a fault of Fleetlens affects them all.
            if last is None and accepts_kind_and_severity(queue.destination.settings, alert):
                self._add(alert, name, Event.OPENED, None, now)
            elif last and alert.severity.rank > last.message.announced.severity.rank:
                self._add(alert, name, Event.ESCALATED, last, now)

    def _resolve(self, kind: Kind, resolution: Resolution, now: int) -> None:
        for last in self._open_alerts(kind).values():
            alert = msgspec.structs.replace(
                last.message.incident, status=IncidentStatus.RESOLVED, resolution=resolution, ended_at=now
            )
            self._add(alert, last.destination, Event.RESOLVED, last, now)

    def _is_silenced(self, alert: Incident, now: int) -> bool:
        return (silenced_until(alert, self._reporter.snapshot.silences) or 0) > now

    def _add(
        self, alert: Incident, destination: str, event: Event, last: Notification | None, now: int
    ) -> None:
        labels = AlertLabels(severity=alert.severity, agent="", environment="")
        replaces = last.message.announced if last and event is Event.ESCALATED else None
        self._notifications.append(
            Notification(
                id=f"msg_{stable_id(alert.id, destination, event)}",
                incident_id=alert.id,
                destination=destination,
                event=event,
                sequence=last.sequence + 1 if last else 1,
                message=Message(incident=alert, announced=labels, replaces=replaces),
                created_at=now,
            )
        )

    def _text(self, notification: Notification) -> AlertText:
        """Keep only the facts that apply. Link to the front page, because these alerts have no web page."""
        text = alert_text(notification, self._base_url)
        facts = {label: text.facts[label] for label in ("Since", "Why this severity")}
        if notification.event is Event.RESOLVED:
            facts = {"Outcome": _OUTCOMES[notification.message.incident.kind], **facts}
        return dataclasses.replace(text, facts=facts, url=f"{self._base_url}/")
