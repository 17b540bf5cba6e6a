"""An operator's word that a cohort's new level is its normal one.

The scan is the only writer of its findings, so the API leaves a request, which the scan takes up.
"""

from fleetlens_core.model import Row
from fleetlens_core.store import Store, in_chunks

ACCEPTANCES = "acceptances"


class _Acceptance(Row, kw_only=True):
    finding_id: str


def request_acceptance(store: Store, *finding_ids: str) -> None:
    store.insert(ACCEPTANCES, [_Acceptance(finding_id=each) for each in finding_ids])


def accepted_among(store: Store, finding_ids: set[str]) -> list[str]:
    sql = f"SELECT DISTINCT finding_id FROM {ACCEPTANCES} WHERE finding_id IN {{ids:Array(String)}}"
    return [found for ids in in_chunks(finding_ids) for (found,) in store.rows(sql, {"ids": ids})]
