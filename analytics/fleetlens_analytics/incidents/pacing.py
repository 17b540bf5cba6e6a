"""Lets the further findings of a known problem wait for a few seconds, so that they share one update.

An update recounts its incidents with a dozen statements, however few findings it has. A large fleet always
has some runs that loop, and would otherwise pay for an update every second.
"""

from collections.abc import Hashable, Sequence

from fleetlens_analytics.incidents.findings import IncomingFinding
from fleetlens_core.clock import MINUTE, SECOND

UPDATE_EVERY = 15 * SECOND
"""The longest that a finding waits."""

_FREE_UPDATES = 5  # the first bursts of a problem are counted at once
_KNOWN_FOR = 5 * MINUTE
_MAX_WAITING = 10_000
_MAX_KNOWN = 20_000


class WaitingFindings:
    """The findings that have been read, and that no update has placed yet.

    A finding may wait only if it is about one run, and a recent update had a finding with the same kind,
    subject, agent, environment, status and confidence. So the first sign of anything new never waits.
    """

    def __init__(self) -> None:
        self.findings: dict[str, IncomingFinding] = {}
        """The latest version of each, in the order in which they were read."""
        self.published_since: int | None = None
        """When the oldest of their batches was published."""
        self._known: dict[Hashable, int] = {}
        self._has_news = False
        self._paid_until = 0
        """Each update moves this on by `UPDATE_EVERY`, and another may start once it has passed."""

    def add(self, findings: Sequence[IncomingFinding], published_at: int, now: int) -> None:
        for finding in findings:
            row, earlier = finding.row, self.findings.get(finding.row.finding_id)
            if earlier is None or row.version >= earlier.row.version:
                self.findings.pop(row.finding_id, None)
                self.findings[row.finding_id] = finding
            self._has_news |= not row.trace_id or self._known.get(_likeness(finding), 0) <= now
        if findings:
            self.published_since = self.published_since or published_at

    def are_due(self, now: int) -> bool:
        is_urgent = self._has_news or len(self.findings) >= _MAX_WAITING
        return bool(self.findings) and (is_urgent or now >= self._paid_until)

    def placed(self, now: int) -> None:
        """Call this after an update that took all the findings."""
        if self.findings:
            earliest = now - _FREE_UPDATES * UPDATE_EVERY
            self._paid_until = min(max(self._paid_until, earliest), now) + UPDATE_EVERY
        self._known = {key: until for key, until in self._known.items() if until > now}
        for finding in self.findings.values():
            if len(self._known) < _MAX_KNOWN:
                self._known[_likeness(finding)] = now + _KNOWN_FOR
        self.findings, self.published_since, self._has_news = {}, None, False

    def forget_known(self) -> None:
        """Call this when incidents may have ended, because their next findings will open new ones."""
        self._known = {}


def _likeness(finding: IncomingFinding) -> Hashable:
    row = finding.row
    names = finding.kind, finding.subject, finding.service, finding.agent, row.environment
    return *names, row.status, row.sure, row.informational, row.late
