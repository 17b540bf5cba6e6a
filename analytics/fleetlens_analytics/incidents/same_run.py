"""Keeps the findings that one problem causes in a run in one incident. `stages` says which those are.

A finding joins the incident of the latest stage that its run has reached, as a *related* finding. The stages
can be found in any order, so there are three more rules:

- When a later stage is found, the run's earlier findings move to its incident. If it has none yet, it takes
  over theirs, and the people who were alerted get an escalation and no second alert.
- If an incident's runs have shown an early stage before, the next such finding waits in that incident.
- A related finding that nothing explains when its run closes, or after `_MAX_WAIT`, leaves for an incident
  of its own. So an incident never hides a different problem for long.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence

import msgspec

from fleetlens_analytics.incidents.findings import IncomingFinding
from fleetlens_analytics.incidents.grouping import Grouping
from fleetlens_core.clock import MINUTE, SECOND
from fleetlens_core.model.finding import FindingStatus
from fleetlens_core.model.incident import Incident, IncidentFinding
from fleetlens_core.model.run import State
from fleetlens_core.queries import incident_findings
from fleetlens_core.queries.summaries import find_summaries
from fleetlens_core.store import Store

CHECK_WAITING_EVERY = 15 * SECOND

_MAX_WAIT = 5 * MINUTE
_MAX_WAITING = 5000
_MAX_ROWS_TAKEN_OVER = 5000


class SameRun:
    """Places the findings that have a stage, during one update."""

    def __init__(self, store: Store, grouping: Grouping) -> None:
        self._store, self._grouping = store, grouping
        self._by_run: defaultdict[str, dict[str, IncidentFinding]] = defaultdict(dict)

    def place(self, findings: Sequence[IncomingFinding], stored: Mapping[str, IncidentFinding]) -> None:
        """`stored` holds the rows of earlier versions, by finding id."""
        leaving = {each.row.finding_id for each in findings if not each.source}
        traces = {each.row.trace_id for each in findings}
        for row in incident_findings.with_stage_in_open_incidents(self._store, traces):
            if row.finding_id not in leaving:
                self._by_run[row.trace_id][row.finding_id] = row
        for finding in sorted(findings, key=lambda each: -each.row.stage):
            row = finding.row
            # A later stage may have moved the finding during this update.
            self._place(finding, self._by_run[row.trace_id].get(row.finding_id) or stored.get(row.finding_id))

    def _place(self, finding: IncomingFinding, stored: IncidentFinding | None) -> None:
        grouping, row = self._grouping, finding.row
        others = [
            each
            for each in self._by_run[row.trace_id].values()
            if each.finding_id != row.finding_id and grouping.is_open(each.incident_id)
        ]
        earlier = [each for each in others if each.stage < row.stage] if _explains(row) else []
        if grouping.stays(finding, stored) or row.status is FindingStatus.WITHDRAWN:
            placed = grouping.assign(finding, stored)
        elif host := self._host(finding, others):
            placed = grouping.add(finding, host, related=host.cause != finding.cause)
        else:
            # An incident can be taken over only by a problem that has no incident yet.
            taken = None if grouping.open_incident_for(finding) else self._take_over(finding, earlier)
            placed = grouping.assign(finding, None, in_place_of=taken)
        if placed is None:
            return
        self._remember(placed)
        if not placed.related and (incident := grouping.incidents[placed.incident_id]).ended_at is None:
            for each in earlier:
                if each.incident_id != incident.id and not incident.background:
                    related = IncomingFinding.from_row(each, incident).cause != finding.cause
                    self._remember(grouping.move(each, incident, related=related))

    def _remember(self, row: IncidentFinding) -> None:
        self._by_run[row.trace_id].pop(row.finding_id, None)
        if row.status is not FindingStatus.WITHDRAWN:
            self._by_run[row.trace_id][row.finding_id] = row

    def _host(self, finding: IncomingFinding, others: list[IncidentFinding]) -> Incident | None:
        """Return the incident of a later stage that the finding's run has reached, or is likely to reach."""
        later = [each for each in others if each.stage > finding.row.stage and _explains(each)]
        later.sort(key=lambda each: -each.stage)
        hosts = [self._grouping.incidents[each.incident_id] for each in later]
        if finding.source:  # it is new, so it has not waited yet
            hosts += self._grouping.with_related(finding)
        # Nobody is alerted about an incident at its usual rate, so it could hide the finding.
        return next((each for each in hosts if not each.background), None)

    def _take_over(self, finding: IncomingFinding, earlier: list[IncidentFinding]) -> Incident | None:
        """Return an incident of earlier stages that has no run which ended without the finding's problem.

        Its findings become related ones.
        """
        grouping = self._grouping
        main = max((each for each in earlier if not each.related), key=lambda each: each.stage, default=None)
        if main is None:
            return None
        incident, rows = grouping.incidents[main.incident_id], earlier
        if incident.impact.findings > 1:
            rows = incident_findings.active(self._store, [incident.id], _MAX_ROWS_TAKEN_OVER)
            if len(rows) == _MAX_ROWS_TAKEN_OVER or not all(each.kind for each in rows):
                return None
            trace_ids = {each.trace_id for each in rows} - {finding.row.trace_id, ""}
            runs = find_summaries(self._store, trace_ids).values()
            if sum(run.state is State.OPEN or finding.kind in run.finding_kinds for run in runs) < len(
                trace_ids
            ):
                return None
        current = {each.finding_id: each for each in (*rows, *grouping.rows_of(incident))}
        for each in current.values():
            if each.incident_id == incident.id and each.stage:
                self._remember(grouping.move(each, incident, related=True))
        return incident


def _explains(row: IncidentFinding) -> bool:
    """A doubtful or harmless finding must not take the place of one that would send an alert."""
    return row.sure and not row.informational and row.status is not FindingStatus.WITHDRAWN


def unexplained(
    store: Store, incidents: Mapping[str, Incident], now: int
) -> tuple[list[tuple[IncidentFinding, IncomingFinding]], bool]:
    """Return the related findings that must leave their incidents, and whether others are still waiting."""
    ids = [each.id for each in incidents.values() if each.ended_at is None and each.related_causes]
    rows = incident_findings.unexplained(store, ids, _MAX_WAITING)
    runs = find_summaries(store, {each.trace_id for each in rows}) if rows else {}
    leaving = []
    for row in rows:
        incident, run = incidents[row.incident_id], runs.get(row.trace_id)
        closed = run is not None and run.state is not State.OPEN
        # The summary may list a finding that this job has yet to read.
        on_its_way = run is not None and row.kind != incident.kind and incident.kind in run.finding_kinds
        if (closed and not on_its_way) or now - row.joined_at >= _MAX_WAIT:
            finding = IncomingFinding.from_row(row, incident)
            finding.row = msgspec.structs.replace(row, joined_at=max(now, row.joined_at + 1), seen_at=now)
            leaving.append((row, finding))
    return leaving, len(leaving) < len(rows)
