import json

import pytest

from fleetlens_core.model.kinds import Kind
from testkit.api import api_client
from tests.support.releases import INCIDENT_ID, Shop

pytestmark = pytest.mark.jobs("tracker", "bad_run_keeper", "sampler")

PATH = f"/api/v1/incidents/{INCIDENT_ID}/regression-set"
NO_OTHER_KEEPS = {"baseline_rate": 0, "first_runs": 0}


def cases(response):
    assert response.status_code == 200, response.text
    return [json.loads(line) for line in response.text.splitlines()]


def test_every_bad_run_is_exported_with_its_input_output_scores_and_ids(fleet):
    shop = Shop(fleet)
    shop.break_with("error")
    fleet.advance(130, every=65)
    response = api_client(fleet).get(PATH)
    exported = {each["trace_id"]: each for each in cases(response)}
    assert len(exported) == int(response.headers["Fleetlens-Bad-Runs"]) == 60
    assert exported.keys() >= {each.id for each in shop.hit}
    case = exported[shop.hit[0].id]
    assert (case["input"], case["output"]) == ("Please book order 101.", "Order 101 is in hand.")
    assert case["messages"] == [{"role": "user", "content": "Please book order 101."}]
    assert case["scores"] == {"success": 0}
    assert (case["task"], case["session_id"], case["incident_id"]) == (
        case["trace_id"],
        "session-101",
        INCIDENT_ID,
    )
    assert case["dimensions"]["prompt_version"] == "v2"


def test_runs_that_nothing_else_keeps_are_kept_up_to_the_setting_and_outlive_the_hot_window(open_fleet):
    fleet = open_fleet(sampling={**NO_OTHER_KEEPS, "runs_per_incident": 30})
    shop = Shop(fleet)
    shop.break_with("refusal", scored=False)
    shop.change_incident(metric="symptom:refusal")
    client = api_client(fleet)
    assert (
        client.get(PATH)
        .json()["error"]["message"]
        .startswith("None of the incident's bad runs has been kept")
    )

    fleet.advance(130, every=65)
    fleet.restart()
    fleet.advance(2 * fleet.settings.sampling.hot_window.total_seconds(), every=3600)
    assert fleet.store.scalar("SELECT count() FROM hot_spans") == 0
    response = client.get(PATH)
    assert response.headers["Fleetlens-Bad-Runs"] == "50"
    exported = cases(response)
    assert len({each["trace_id"] for each in exported}) == len(exported) == 30
    assert {(*each["symptoms"], each["output"]) for each in exported} == {
        ("refusal", "I'm sorry, but I can't help with that.")
    }

    shop.change_incident(kind=Kind.NO_TRAFFIC)
    assert "not about bad runs" in client.get(PATH).json()["error"]["message"]


def test_an_unknown_incident_has_no_regression_set_or_explanation(api):
    assert api.get(PATH).status_code == 404
    assert api.get(f"/api/v1/incidents/{INCIDENT_ID}/explanation").status_code == 404
