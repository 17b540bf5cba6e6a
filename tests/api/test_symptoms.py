import pytest

from testkit.api import api_client
from testkit.traces import Trace
from tests.support.chats import ANSWER, REFUSAL, Chat


@pytest.mark.jobs("tracker")
def test_symptoms_show_in_the_api_on_the_pages_and_in_the_view(fleet):
    refuses, empty, healthy = (Chat().say(reply).root() for reply in (REFUSAL, "", ANSWER))
    unknown = Trace().llm().root()
    fleet.send(refuses, empty, healthy, unknown)
    fleet.finish()
    api = api_client(fleet.settings, fleet.store)

    def listed(*names):
        runs = api.get("/api/v1/runs", params={"symptom": names}).json()["items"]
        return {run["trace_id"]: run["symptoms"] for run in runs}

    found = {refuses.id: ["refusal"], empty.id: ["empty_reply"]}
    assert listed() == {**found, healthy.id: [], unknown.id: None}
    assert listed("any") == listed("refusal", "empty_reply") == found
    assert listed("refusal") == {refuses.id: ["refusal"]}
    misspelt = api.get("/api/v1/runs?symptom=refusals")
    assert misspelt.status_code == 422
    assert "refusal, gave_up" in misspelt.json()["error"]["message"]

    assert "The final reply refuses the request." in api.get(f"/runs/{refuses.id}").text
    assert "Not known from this run" in api.get(f"/runs/{unknown.id}").text
    page = api.get("/runs?symptom=refusal").text
    assert (refuses.id in page, empty.id in page) == (True, False)
    front = api.get("/").text
    assert front.index("Symptom rate") < front.index("66.7%") < front.index("Failure rate")
    assert "33.3%" in api.get("/cohorts?metric=symptom:refusal").text

    rows = fleet.store.rows("SELECT trace_id, symptoms, has_symptom FROM fleet_runs")
    assert {trace_id: (list(names), has) for trace_id, names, has in rows} == {
        refuses.id: (["refusal"], True),
        empty.id: (["empty_reply"], True),
        healthy.id: ([], False),
        unknown.id: ([], None),
    }
