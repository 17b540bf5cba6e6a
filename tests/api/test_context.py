from fleetlens_core.clock import DAY, MINUTE
from fleetlens_core.model.run import Outcome, State
from testkit.api import api_client
from testkit.traces import START
from tests.support.rows import put_runs, run_row


def run(number, share, score, *, agent="support", at=START - MINUTE, measures=None, **fields):
    return run_row(
        number,
        at=at,
        dimensions={"agent": agent, "model": "gpt-4o"},
        measures={**({} if share is None else {"context_share": share}), **(measures or {})},
        scores={"correct": score},
        **fields,
    )


def curves(settings, store, **params):
    response = api_client(settings, store).get("/api/v1/context/quality", params=params)
    assert response.status_code == 200, response.text
    return response.json()["curves"]


def test_the_curve_shows_where_an_agents_quality_starts_to_fall(open_store):
    settings, store = open_store()
    put_runs(
        store,
        *(run(("low", n), 0.25, float(n < 36)) for n in range(40)),
        *(run(("high", n), 0.7, float(n < 16)) for n in range(40)),
        run("other", 1.2, 1.0, agent="billing", outcome=Outcome.FAILED),
    )
    (curve,) = curves(settings, store, agent="support")
    assert (curve["metric"], curve["runs"], curve["falls_from"]) == ("score:correct", 80, 0.7)
    assert [(band["share_from"], band["quality"]) for band in curve["bands"]] == [(0.2, 0.9), (0.7, 0.4)]
    assert curve["bands"][1]["low"] < 0.4 < curve["bands"][1]["high"] < curve["bands"][0]["low"]
    other = {each["metric"]: each["bands"][0] for each in curves(settings, store, agent="billing")}
    assert (other["success"]["quality"], other["success"]["share_to"]) == (0, 1)


def test_only_recent_closed_runs_that_can_be_credited_to_the_model_count_and_each_once(open_store):
    settings, store = open_store()
    put_runs(store, run(1, 0.5, 0.0))
    put_runs(
        store,
        run(1, 0.5, 1.0, version=2),
        run(2, 0.5, 0.0, state=State.OPEN),
        run(3, None, 0.0),
        run(4, 0.5, 0.0, measures={"model_changed": 1}),
        run(5, 0.5, 0.0, at=START - 30 * DAY),
    )
    assert [(band["runs"], band["quality"]) for band in curves(settings, store)[0]["bands"]] == [(1, 1)]
    assert curves(settings, store, since="2000-01-01T00:00:00Z")[0]["runs"] == 2
    assert curves(settings, store, model="x' OR 1=1") == []
