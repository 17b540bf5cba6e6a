from urllib.parse import parse_qs, urlsplit

import pytest

from fleetlens_api.pages.names import short_names
from fleetlens_core.clock import DAY, HOUR, MINUTE
from fleetlens_core.model.run import Outcome, State
from testkit.api import api_client
from testkit.traces import START
from tests.support.pages import visit
from tests.support.rows import put_runs, run_row, trace_id

LONG = "customer-support-production-europe-west-tenant-"


@pytest.fixture
def show(open_store):
    """Store some runs, and return a function that visits a page. Each run is a dict of fields."""
    settings, store = open_store(scores={"toxicity": {"higher_is_better": False}})
    client = api_client(settings, store)

    def show(runs):
        defaults = {"at": START - HOUR, "has_root": True, "outcome": Outcome.OK}
        put_runs(store, *(run_row(n, **defaults | fields) for n, fields in enumerate(runs)))
        return lambda path="/cohorts", status=200, **params: visit(client, path, status, **params)

    return show


def of(tenant, **fields):
    return {"dimensions": {"tenant": tenant}, **fields}


def listed(page):
    return {link.removeprefix("/runs/") for link in page.links if link.startswith("/runs/")}


def test_a_score_is_shown_and_drawn_in_its_own_units(show):
    get = show([of("calm", scores={"toxicity": 0.95})] * 60 + [of("rude", scores={"toxicity": 0.4})] * 60)
    page = get(metric="score:toxicity", by="tenant", across="agent")
    assert "Scale 0 to 1, lower is better. Overall 0.325" in page.text
    assert "tenant=rude, agent=support 0.6 0.474 to 0.714" in page.text
    assert "calm / support: 0.05 (0.017 to 0.137)" in page.text  # the chart's tooltip
    assert [cell["class"] for tag, cell in page.tags if tag == "td" and "-" in cell.get("class", "")] == [
        "better-3",
        "worse-3",
    ]
    assert "Score: toxicity 0.325" in get("/").text


def test_a_cell_opens_exactly_the_runs_that_it_counts(show):
    scored = {"scores": {"toxicity": 0.9}}
    others = [of("a"), of("a", state=State.OPEN, **scored), of("a", at=START - 2 * DAY, **scored)]
    get = show([of("a", **scored)] * 3 + others + [of("b", **scored)])
    for across in ("", "agent"):
        page = get(metric="score:toxicity", by="tenant", across=across)
        cell, row = [link for link in page.links if "tenant%3Da" in link and "with_metric" in link]
        assert listed(get(cell)) == listed(get(row)) == {trace_id(n) for n in range(3)}
    assert listed(get(next(link for link in page.links if "without_metric" in link))) == {trace_id(3)}


def test_costs_have_totals_and_unpriced_runs_are_counted_beside_them(show):
    get = show([of("a", cost_usd=2.0)] * 3 + [of("b", cost_usd=5.0), of("b")] + [of("unpriced")] * 4)
    text = get(metric="cost_usd", by="tenant", sort="total").text
    assert "5 of 9 closed runs have no cost" in text
    assert text.index("at least $5.00 1 1 1") < text.index("$6.00 3 3 0") < text.index("tenant=unpriced")
    assert "at least $11.00 4 5" in text
    assert "4 of 4 closed runs have no cost" in get(metric="cost_usd", where="tenant=unpriced").text


def test_yesterday_and_a_range_count_only_their_own_runs(show):
    midnight = START // DAY * DAY
    get = show([{"at": at} for at in (midnight - DAY - 1, midnight - DAY, midnight - MINUTE, midnight)])
    yesterday = next(link for link in get().links if link.startswith("/cohorts?since") and "until" in link)
    page = get(yesterday)
    assert "from 2 closed runs" in page.text
    fields = {a["name"]: a["value"] for _, a in page.tags if a.get("type") == "datetime-local"}
    assert "from 2 closed runs" in get(**fields).text
    assert "from 3 closed runs" in get(since="", until=fields["until"], period="7d").text


def test_the_worst_cohort_is_shown_however_many_are_larger(show, monkeypatch):
    monkeypatch.setattr("fleetlens_api.pages.cohorts._MAX_COHORTS", 35)
    healthy = [of(f"big{n % 40}") for n in range(400)]
    get = show([*healthy, *[of("small", outcome=Outcome.FAILED)] * 8])
    for across in ("", "agent"):
        page = get(metric="failure_rate", by="tenant", across=across)
        rows = [a["title"] for _, a in page.tags if a.get("scope") == "row"]
        assert (len(rows), "small" in rows) == (30, True)
        assert "The map has 30 of over 35 cohorts" in page.text


def test_long_names_keep_the_part_in_which_they_differ(show):
    assert "customer…acme" in show([of(LONG + "acme"), of(LONG + "apex")])(by="tenant").text
    alike = [f"{LONG}{middle}-and-then-a-long-tail-{end}" for middle in "xy" for end in "12"]
    assert len(set(short_names([*alike, "", "short"]).values())) == 6


def test_a_filters_new_value_replaces_the_old_one(show):
    page = show([of("a"), of("b"), of("b")])(where="tenant=a", name="tenant", value="b")
    assert "from 2 closed runs" in page.text
    chip = page.having("chip")
    assert [parse_qs(urlsplit(each["href"]).query) for each in chip] == [{}]


def test_a_mistake_is_shown_beside_its_field_and_the_input_is_kept(show):
    get = show([])
    for field, mistaken, message in [
        ("since", {"since": "last <b>week"}, "Write a date and time"),
        ("since", {"since": "2020-01-02T00:00", "until": "2020-01-01T00:00"}, "The start must be before"),
        ("metric", {"metric": "luck"}, "'luck' is not a metric"),
        ("across", {"across": "colour"}, "'colour' is not a dimension"),
        ("value", {"value": "x" * 901}, "at most 900 characters"),
    ]:
        sent = {"metric": "cost_usd", "by": "tenant", "name": "region", "value": "eu"} | mistaken
        page = get(status=422, **sent)
        assert message in page.text
        assert [a["name"] for _, a in page.tags if "aria-invalid" in a] == [field]
        kept = {a.get("value") for tag, a in page.tags if tag == "input" or "selected" in a}
        assert set(sent.values()) <= kept
    assert "period: Input should be" in get(status=422, period="1y").text
