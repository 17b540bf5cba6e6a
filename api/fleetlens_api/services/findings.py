"""Reads findings, and accepts the new metric level that a cohort's finding reports."""

from fleetlens_analytics.incidents.actions import record_action
from fleetlens_api.errors import ApiError, Code
from fleetlens_api.models.base import Page
from fleetlens_api.models.findings import Finding, FindingQuery, finding_model
from fleetlens_api.models.incidents import Remark
from fleetlens_api.services.parameters import decode_position, dimension_filter, encode_position, time_range
from fleetlens_core.model.finding import FindingStatus
from fleetlens_core.model.incident import ActionKind
from fleetlens_core.queries import incident_findings
from fleetlens_core.queries.acceptances import accepted_among, request_acceptance
from fleetlens_core.queries.findings_listing import FindingFilter, finding_by_id, page_of_findings
from fleetlens_core.settings import Settings
from fleetlens_core.store import Store


def get_finding(store: Store, settings: Settings, finding_id: str) -> Finding:
    if finding := finding_by_id(store, finding_id, settings.queries.limits()):
        return finding_model(finding)
    raise ApiError(
        Code.NOT_FOUND, "There is no such finding. It may have expired, or been withdrawn after new evidence."
    )


def list_findings(store: Store, settings: Settings, query: FindingQuery) -> Page[Finding]:
    since, until = time_range(query.since, query.until)
    wanted = FindingFilter(
        since=since,
        until=until,
        dimensions=dimension_filter(query, settings),
        session_id=query.session_id,
        trace_id=query.trace_id,
        status=query.status,
        kinds=query.kind,
    )
    after = decode_position(query.cursor, query.sort)
    findings, last = page_of_findings(
        store, wanted, sort=query.sort, after=after, limit=query.limit, limits=settings.queries.limits()
    )
    return Page(items=[finding_model(each) for each in findings], next=encode_position(last, query.sort))


def accept_level(store: Store, settings: Settings, finding_id: str, remark: Remark) -> Finding:
    """Ask the cohort scan to treat the finding's new level as normal. Asking twice has no further effect."""
    finding = get_finding(store, settings, finding_id)
    if not finding.metric:
        raise ApiError(Code.CONFLICT, "Only a finding about a cohort's metric has a level to accept.")
    if finding.status is FindingStatus.ACTIVE:
        _record_acceptance(store, finding_id, remark)
    elif not finding.accepted:
        raise ApiError(Code.CONFLICT, "This finding has already ended.")
    return finding


def _record_acceptance(store: Store, finding_id: str, remark: Remark) -> None:
    """Also record the action on the finding's incident, which ends when all its findings are accepted."""
    member = incident_findings.latest_by_finding(store, [finding_id]).get(finding_id)
    acceptable = {finding_id}
    if member:
        acceptable.update(incident_findings.acceptable_finding_ids(store, member.incident_id))
    unaccepted = acceptable.difference(accepted_among(store, acceptable))
    if finding_id not in unaccepted:
        return
    # Record the action first. If the next write fails, a retry then still gets past the check above.
    if member:
        kind = (
            ActionKind.ACCEPT
            if unaccepted == {finding_id} and not member.related
            else ActionKind.ACCEPT_FINDING
        )
        author, note = remark.author or "", remark.note or ""
        record_action(store, member.incident_id, kind, author=author, note=note, about=finding_id)
    request_acceptance(store, finding_id)
