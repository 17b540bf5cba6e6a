"""The findings in the report of `fleetlens analyze`. Cohort findings with one cause are printed as one."""

from collections import defaultdict
from dataclasses import dataclass, field

from fleetlens.terminal import out, print_indented
from fleetlens_core.clock import to_datetime
from fleetlens_core.model.finding import Finding, FindingStatus
from fleetlens_core.model.kinds import Kind
from fleetlens_core.queries import incident_findings, incidents
from fleetlens_core.store import Store

_ENTRIES_PER_KIND = 5
_MAX_SAME_CAUSE = 10


@dataclass
class _Entry:
    finding: Finding
    title: str = ""
    same_cause: list[str] = field(default_factory=list)
    """A line for each other cohort finding in its incident, and for the drift of the same release."""


def print_findings(store: Store, findings: list[Finding]) -> None:
    if not findings:
        out.print("No findings.", style="bold green")
    by_kind: defaultdict[str, list[_Entry]] = defaultdict(list)
    for entry in _entries(store, findings):
        by_kind[entry.finding.kind].append(entry)
    for kind, entries in by_kind.items():
        out.print(f"{kind}: {len(entries):,}", style="bold red")
        for entry in entries[:_ENTRIES_PER_KIND]:
            _print_entry(entry)
        if len(entries) > _ENTRIES_PER_KIND:
            out.print(f"  and {len(entries) - _ENTRIES_PER_KIND:,} more; --json lists them all", style="dim")


def _entries(store: Store, findings: list[Finding]) -> list[_Entry]:
    """Fold each incident's cohort findings into its main finding. Those about many runs come first."""
    rows = incident_findings.latest_by_finding(store, [each.id for each in findings])
    by_incident: defaultdict[str, list[Finding]] = defaultdict(list)
    for finding in findings:
        if row := rows.get(finding.id):
            by_incident[row.incident_id].append(finding)

    entries = {finding.id: _Entry(finding) for finding in findings}
    for incident in incidents.by_ids(store, by_incident):
        members = by_incident[incident.id]
        main = max(members, key=lambda f: (not rows[f.id].related, rows[f.id].summary == incident.summary))
        for other in members:
            if other is not main and not other.trace_id and (headline := rows[other.id].headline):
                entries[main.id].title = incident.title
                entries[main.id].same_cause.append(headline)
                del entries[other.id]
    releases = [each for each in entries.values() if each.finding.release]
    for drift in (each for each in findings if each.kind is Kind.DRIFT):
        if entry := next((each for each in releases if _is_same_release(drift, each.finding)), None):
            entry.same_cause.append(drift.summary)
            del entries[drift.id]
    return sorted(
        entries.values(), key=lambda e: (not (e.finding.cohort or e.same_cause), e.finding.informational)
    )


def _is_same_release(drift: Finding, regression: Finding) -> bool:
    values = regression.dimensions | regression.cohort
    return drift.cohort.items() <= values.items() and not drift.cohort.keys().isdisjoint(regression.release)


def _print_entry(entry: _Entry) -> None:
    finding = entry.finding
    if entry.title:
        print_indented(entry.title, 2, "bold")
    print_indented(finding.summary, 2)
    when = f"{to_datetime(finding.detected_at):%Y-%m-%d %H:%M:%S} UTC"
    where = f", trace {finding.trace_id}" if finding.trace_id else ""
    resolved = ", since resolved" if finding.status is FindingStatus.RESOLVED else ""
    suspected = ", only suspected" if finding.kind is Kind.LOOP and finding.informational else ""
    out.print(f"    {when}{where}{resolved}{suspected}", style="dim", soft_wrap=True)
    if entry.same_cause:
        print_indented("With the same cause:", 4)
    for headline in entry.same_cause[:_MAX_SAME_CAUSE]:
        print_indented(headline, 6)
    if (more := len(entry.same_cause) - _MAX_SAME_CAUSE) > 0:
        print_indented(f"and {more:,} more; --json lists them all", 6, "dim")
