from fleetlens_core.rows.finding import FindingKind
from fleetlens_core.rows.incident import IncidentKind


def test_an_incident_is_of_a_findings_kind_or_about_what_did_not_arrive_or_about_fleetlens():
    assert set(IncidentKind) == {*FindingKind, "no_traffic", "no_scores", "pipeline_fault", "data_damaged"}
