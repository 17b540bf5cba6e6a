"""Sends Fleetlens's own faults to the alert destinations.

These alerts do not pass through the incidents job, the outbox or the notifier, because those may be what
is broken. There is one alert for all stalled jobs and one for all damage, so an outage pages once.
"""

import secrets
from collections.abc import Callable
from dataclasses import dataclass
from dataclasses import replace as with_changes

from msgspec.structs import replace

from fleetlens_analytics.alerts.destinations import open_destination
from fleetlens_analytics.alerts.lane import Lane
from fleetlens_analytics.alerts.links import base_url
from fleetlens_analytics.alerts.wording import Wording, word
from fleetlens_analytics.health import stalls
from fleetlens_analytics.health.reporter import DAMAGE_ALERT_LASTS, Reporter
from fleetlens_analytics.incidents.claims import stable_id
from fleetlens_analytics.incidents.kinds import PROFILES
from fleetlens_analytics.incidents.silences import silenced_until
from fleetlens_core.clock import MINUTE, SECOND, Clock, nanoseconds
from fleetlens_core.model.health import Stall
from fleetlens_core.model.incident import Incident, IncidentStatus, Resolution, Severity
from fleetlens_core.model.incident_notification import Announced, DeliveryState, Event, Message, Notification
from fleetlens_core.model.kinds import Kind
from fleetlens_core.settings import Settings
from fleetlens_core.settings.alerts import DestinationSettings

# After a pause of the whole process every job looks stalled for a moment.
_CONFIRM_AFTER = 5 * SECOND
_WAIT_FOR_REPAIR = MINUTE
_MOST_STALLS_NAMED = 8
_MOST_NOTIFICATIONS = 1000
_OUTCOMES = {
    Kind.PIPELINE_FAULT: "Every job is working again.",
    Kind.DATA_DAMAGED: "No more damage has been found for an hour. What was lost is still lost.",
}


@dataclass(frozen=True)
class _Fault:
    severity: Severity
    summary: str
    reason: str
    started_at: int


class Watchdog:
    """Reads only memory: this process's jobs, and what the reporter last read from the store.

    Analytics replica 0 sends the alerts. If it goes silent, the next replica reports that.
    """

    name = "watchdog"
    interval = 1.0

    def __init__(
        self, settings: Settings, clock: Clock, reporter: Reporter, own_stalls: Callable[[], list[Stall]]
    ) -> None:
        self._clock = clock
        self._reporter = reporter
        self._own_stalls = own_stalls
        self._replica = settings.analytics.replica
        self._base_url = base_url(settings)
        self._stalled_after = nanoseconds(settings.health.stalled_after)
        self._lanes = {
            name: Lane(name, open_destination(name, each), clock)
            for name, each in settings.alerts.named_destinations().items()
        }
        self._notifications: list[Notification] = []
        """Of the alerts that are open, or whose end has yet to be delivered. Oldest first."""
        self._restored = False
        self._stalled_since: int | None = None
        # After a restart, a job that is still broken needs time to count as stalled again.
        self._stalled_until = clock.now() + self._stalled_after

    @property
    def busy(self) -> bool:
        """Whether a request is under way."""
        return any(lane.busy for lane in self._lanes.values())

    def tick(self) -> bool:
        now = self._clock.now()
        self._restore(now)
        self._collect()
        self._follow_stalls(now)
        self._follow_damage(now)
        silences = self._reporter.known.silences
        for name, lane in self._lanes.items():
            lane.hold(
                each
                for each in self._notifications
                if each.destination == name
                and each.state is DeliveryState.PENDING
                and (
                    each.event is Event.RESOLVED
                    or (silenced_until(each.message.incident, silences) or 0) <= now
                )
            )
            lane.start(now, self._word)
        if self._restored:
            self._reporter.alerts = list(self._notifications)
        return False

    def _restore(self, now: int) -> None:
        if self._restored or (saved := self._reporter.alerts) is None:
            return
        saved = [each for each in saved if each.destination in self._lanes]
        self._notifications, self._restored = saved + self._notifications, True
        for each in saved:
            if each.state is DeliveryState.DELIVERED:
                self._lanes[each.destination].keep_telling(each, now)

    def _collect(self) -> None:
        tried = {each.id: each for lane in self._lanes.values() for each, _ in lane.collect()}
        current = [tried.get(each.id, each) for each in self._notifications]
        ended = {
            (each.incident_id, each.destination)
            for each in current
            if each.event is Event.RESOLVED and each.state is not DeliveryState.PENDING
        }
        going = [each for each in current if (each.incident_id, each.destination) not in ended]
        self._notifications = going[-_MOST_NOTIFICATIONS:]

    def _follow_stalls(self, now: int) -> None:
        others = self._reporter.known.other_stalls
        silent = {stall.process for stall in others if not stall.job}
        sends = all(stalls.replica_name(earlier) in silent for earlier in range(self._replica))
        found = [*self._own_stalls(), *others] if sends else []
        if not found:
            self._stalled_since = None
            if now - self._stalled_until >= self._stalled_after:  # so that a flapping job pages once
                self._end(Kind.PIPELINE_FAULT, now)
            return
        self._stalled_since, self._stalled_until = self._stalled_since or now, now
        if now - self._stalled_since < _CONFIRM_AFTER:
            return
        found.sort(key=lambda stall: (not stall.stops_alerts, -stall.seconds))
        lines = [stalls.describe(stall) for stall in found[:_MOST_STALLS_NAMED]]
        if len(found) > _MOST_STALLS_NAMED:
            lines.append(f"{len(found) - _MOST_STALLS_NAMED} more are stalled.")
        if not self._reporter.store_works:
            lines.insert(0, "ClickHouse does not answer, or refuses writes.")
        critical = found[0].stops_alerts
        fault = _Fault(
            severity=Severity.CRITICAL if critical else Severity.WARNING,
            summary=" ".join([*lines, "The log has the cause."]),
            reason="Problems in the fleet may go unreported" if critical else "Other alerts still flow",
            started_at=now - int(max(stall.seconds for stall in found) * SECOND),
        )
        self._raise(Kind.PIPELINE_FAULT, fault, now)

    def _follow_damage(self, now: int) -> None:
        places = self._reporter.known.recent_damage if self._replica == 0 else []
        if not self._restored or not self._reporter.has_read:
            return
        if not any(now - each.last_found < DAMAGE_ALERT_LASTS for each in places):
            self._end(Kind.DATA_DAMAGED, now)
            return
        first_found = min(each.first_found for each in places)
        # A short wait lets the one message say how much was rebuilt.
        if now - first_found >= (_CONFIRM_AFTER if all(p.repaired for p in places) else _WAIT_FOR_REPAIR):
            fault = _Fault(
                severity=Severity.WARNING,
                summary=" ".join(each.description for each in places),
                reason="Work goes on, but a disk may be failing",
                started_at=first_found,
            )
            self._raise(Kind.DATA_DAMAGED, fault, now)

    def _open(self, kind: Kind) -> dict[tuple[str, str], Notification]:
        """The last notification of each open alert of this kind, by its id and destination."""
        last = {
            (e.incident_id, e.destination): e for e in self._notifications if e.message.incident.kind is kind
        }
        return {key: each for key, each in last.items() if each.event is not Event.RESOLVED}

    def _raise(self, kind: Kind, fault: _Fault, now: int) -> None:
        told = self._open(kind)
        alert_id = next(iter(told))[0] if told else secrets.token_hex(16)
        alert = Incident(
            id=alert_id,
            kind=kind,
            cause="",
            sequence=1,
            title=PROFILES[kind].happening,
            summary=fault.summary,
            severity=fault.severity,
            reasons=[fault.reason],
            started_at=min(
                (each.message.incident.started_at for each in told.values()), default=fault.started_at
            ),
            opened_at=now,
        )
        if (silenced_until(alert, self._reporter.known.silences) or 0) > now:
            return
        for name, lane in self._lanes.items():
            last = told.get((alert_id, name))
            if last is None and _takes(lane.destination.settings, alert):
                self._add(alert, name, Event.OPENED, None, now)
            elif last and alert.severity.rank > last.message.announced.severity.rank:
                self._add(alert, name, Event.ESCALATED, last, now)

    def _end(self, kind: Kind, now: int) -> None:
        resolution = Resolution.RECOVERED if kind is Kind.PIPELINE_FAULT else Resolution.LAPSED
        for last in self._open(kind).values():
            alert = replace(
                last.message.incident, status=IncidentStatus.RESOLVED, resolution=resolution, ended_at=now
            )
            self._add(alert, last.destination, Event.RESOLVED, last, now)

    def _add(self, alert: Incident, name: str, event: Event, last: Notification | None, now: int) -> None:
        announced = Announced(severity=alert.severity, agent="", environment="")
        replaces = last.message.announced if last and event is Event.ESCALATED else None
        self._notifications.append(
            Notification(
                id=f"msg_{stable_id(alert.id, name, event)}",
                incident_id=alert.id,
                destination=name,
                event=event,
                sequence=last.sequence + 1 if last else 1,
                message=Message(incident=alert, announced=announced, replaces=replaces),
                created_at=now,
            )
        )

    def _word(self, notification: Notification) -> Wording:
        wording = word(notification, self._base_url)
        facts = {name: wording.facts[name] for name in ("Since", "Why this severity")}
        if notification.event is Event.RESOLVED:
            facts = {"Outcome": _OUTCOMES[notification.message.incident.kind], **facts}
        return with_changes(wording, facts=facts, url=f"{self._base_url}/")


def _takes(destination: DestinationSettings, alert: Incident) -> bool:
    """A fault of Fleetlens concerns every agent and every environment."""
    wanted = not destination.kinds or alert.kind in destination.kinds
    return wanted and alert.severity.rank >= destination.min_severity.rank
