"""Figures that are not exact say so wherever they are shown."""

import pytest

from fleetlens.commands.analyze_report import print_text
from testkit.api import api_client
from testkit.traces import Trace

pytestmark = pytest.mark.jobs("tracker")

CACHED = {"gen_ai.usage.cache_read.input_tokens": 0}
TOTALS = {
    "gen_ai.usage.input_tokens": 900,
    "gen_ai.usage.output_tokens": 50,
    "gen_ai.request.model": "gpt-4o",
}


def test_a_bound_reaches_the_api_the_view_the_pages_and_the_report(fleet, capsys):
    exact = Trace(agent="exact").llm(tokens_in=5000, attributes=CACHED).root()
    uncached = Trace(agent="uncached").llm(tokens_in=5000).root()
    partial = Trace(agent="partial").llm(tokens_in=500).llm(tokens_in=None).root()
    hosted = Trace(agent="hosted").root(attributes=TOTALS)
    fleet.send(exact, uncached, partial, hosted)
    fleet.advance(1800)
    client = api_client(fleet)

    runs = {run["agent"]: run for run in client.get("/api/v1/runs").json()["items"]}
    assert runs["exact"]["bounds"] == {}
    assert runs["uncached"]["bounds"]["cost_usd"]["bound"] == "at_most"
    assert "cached" in runs["uncached"]["bounds"]["cost_usd"]["reason"]
    assert (runs["hosted"]["llm_calls"], runs["hosted"]["bounds"]["llm_calls"]["bound"]) == (None, "unknown")
    assert fleet.store.rows(
        "SELECT agent, known_llm_calls, bounds['cost_usd'] FROM fleet_runs ORDER BY 1"
    ) == [
        ("exact", 1, ""),
        ("hosted", None, ""),
        ("partial", 2, "at_least"),
        ("uncached", 1, "at_most"),
    ]

    cohorts = client.get("/api/v1/cohorts", params={"metric": "cost_usd", "by": "agent"}).json()["items"]
    bounds = {each["cohort"]["agent"]: each["bound"] for each in cohorts}
    assert bounds == {"exact": None, "hosted": None, "partial": "at_least", "uncached": "at_most"}
    assert client.get("/api/v1/budgets?agent=hosted").json()["llm_calls"]["runs"] == 0

    page = client.get(f"/runs/{uncached.id}").text
    assert "at most $" in page
    assert "how much input was cached, so all of it is at full price. See" in page
    assert "at least 500</span> / " in client.get(f"/runs/{partial.id}").text
    assert "at least $" in client.get("/runs").text
    for path in ("/", "/cohorts?metric=cost_usd&by=agent"):
        assert all(f"{words} $" in client.get(path).text for words in ("at least", "at most", "about"))

    print_text(fleet.store, fleet.settings)
    rows = {
        line.split()[0]: line.split()
        for line in reversed(capsys.readouterr().out.splitlines())
        if line.strip()
    }
    assert rows["hosted"][3] == "unknown"
    assert (rows["uncached"][-1][:2], rows["partial"][-1][:2], rows["exact"][-1][0]) == ("<=", ">=", "0")
