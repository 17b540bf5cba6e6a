"""The `acceptances` table: requests to treat the level that a cohort finding reports as normal.

Only the job that made a finding may write a new version of it. So the API stores a request here,
and that job resolves the finding.
"""

from collections.abc import Iterable

from fleetlens_core.model import Row
from fleetlens_core.store import Store, in_chunks


class _Acceptance(Row, kw_only=True):
    finding_id: str


def request_acceptance(store: Store, *finding_ids: str) -> None:
    store.insert("acceptances", [_Acceptance(finding_id=finding_id) for finding_id in finding_ids])


def accepted_among(store: Store, finding_ids: Iterable[str]) -> list[str]:
    """Return the ids, among `finding_ids`, that an operator has asked to accept."""
    sql = "SELECT DISTINCT finding_id FROM acceptances WHERE finding_id IN {ids:Array(String)}"
    return [found for ids in in_chunks(finding_ids) for (found,) in store.rows(sql, {"ids": ids})]
