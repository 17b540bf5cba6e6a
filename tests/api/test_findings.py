from fleetlens_core.clock import SECOND, rfc3339
from fleetlens_core.model.finding import FindingStatus
from fleetlens_core.model.kinds import Kind
from testkit.api import every_item
from testkit.traces import START
from tests.support.rows import finding_row, trace_id

FINDINGS = "/api/v1/findings"


def listed(api, **params):
    return [int(each["id"].removeprefix("finding-")) for each in every_item(api, FINDINGS, **params)]


def test_a_withdrawn_finding_is_never_shown(api):
    api.store.insert("findings", [finding_row(1), finding_row(2)])
    api.store.insert("findings", [finding_row(1, status=FindingStatus.WITHDRAWN, version=2)])
    assert listed(api) == [2]
    assert api.get(f"{FINDINGS}/finding-1").status_code == 404
    assert api.get(f"{FINDINGS}/finding-2").json()["detected_at"] == "2026-01-01T00:00:00Z"


def test_findings_are_filtered_sorted_and_paged(api):
    on_cohort = finding_row(
        3,
        kind=Kind.COHORT_REGRESSION,
        cohort={"region": "eu"},
        metric="score:quality",
        status=FindingStatus.RESOLVED,
        detected_at=START + SECOND,
    )
    rows = [
        finding_row(1, trace_id=trace_id(1), dimensions={"region": "eu"}, session_id="s", wasted_usd=0.5),
        finding_row(2, trace_id=trace_id(2), dimensions={"agent": "billing"}, wasted_usd=2.0),
        on_cohort,
    ]
    api.store.insert("findings", rows)
    for params, expected in [
        ({"limit": 1}, [3, 1, 2]),
        ({"sort": "-wasted_usd", "limit": 2}, [2, 1, 3]),
        ({"dimension": "region=eu"}, [3, 1]),
        ({"agent": "billing"}, [2]),
        ({"kind": "loop"}, [1, 2]),
        ({"session_id": "s"}, [1]),
        ({"trace_id": trace_id(2)}, [2]),
        ({"status": "resolved"}, [3]),
        ({"since": rfc3339(START + SECOND)}, [3]),
    ]:
        assert listed(api, **params) == expected, params
    subjects = [(each["trace_id"], each["cohort"]) for each in every_item(api, FINDINGS)]
    assert subjects[:2] == [(None, {"region": "eu"}), (trace_id(1), None)]
