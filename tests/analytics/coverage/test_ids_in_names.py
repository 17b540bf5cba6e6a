import random
import string
import uuid
from itertools import product

import pytest

from fleetlens.commands import analyze_report
from fleetlens_core.clock import SECOND
from testkit.api import api_client
from testkit.traces import START, Trace
from tests.support.pages import visit
from tests.support.summaries import summary, write

pytestmark = pytest.mark.jobs("tracker")

RANDOM = random.Random(1)
IDS = {
    "uuid": lambda n: str(uuid.UUID(bytes=RANDOM.randbytes(16))),
    "hex": lambda n: RANDOM.randbytes(4).hex(),
    "counter": str,
    "timestamp": lambda n: f"2026-01-01T00:{n // 60 % 60:02}:{n % 60:02}.{n:04}",
    "base 62": lambda n: "".join(RANDOM.choices(string.ascii_letters + string.digits, k=32)),
    "short base 62": lambda n: "".join(RANDOM.choices(string.ascii_letters + string.digits, k=8)),
    "pod suffix": lambda n: "7d9f8b6c5d-" + "".join(RANDOM.choices("bcdfghjklmnpqrstvwxz2456789", k=5)),
    "letters": lambda n: "".join(RANDOM.choices(string.ascii_lowercase, k=10)),
    "email": lambda n: "".join(RANDOM.choices(string.ascii_lowercase, k=3 + n % 12)) + "@example.com",
}


def coverage_of(settings, store, dimensions):
    write(store, [summary(START, each, gaps=["no_token_counts"]) for each in dimensions])
    store.clock.move_to(store.clock.now() + SECOND)
    client = api_client(settings, store)
    return client.get("/api/v1/coverage").json(), client


def test_two_thousand_agents_with_ids_are_one_entry_and_real_agents_stay_listed(open_store):
    flood = [{"agent": f"agent-{IDS['uuid'](n)}"} for n in range(2000)]
    real = [{"agent": "triage"}, *[{"agent": "agent-2"}] * 20]
    body, client = coverage_of(*open_store(), flood + real)

    listed = {each["agent"]: (each["runs"], each["blind_spots"][0]["runs"]) for each in body["items"]}
    assert listed == {"agent-<id>": (2000, 2000), "agent-2": (20, 20), "triage": (1, 1)}
    (mistake,) = body["ids_in_names"]
    assert (mistake["attribute"], mistake["names"], mistake["patterns"]) == ("agent", 2000, ["agent-<id>"])
    assert {"agent": mistake["example_name"]} in flood
    page = visit(client, "/coverage")
    for shown in ("2,000 agent names", mistake["example_name"], "gen_ai.agent.name", "triage"):
        assert shown in page.text
    assert f"/runs/{mistake['example']}" in page.links
    assert len(page.text) < 3000


@pytest.mark.parametrize("form", IDS)
def test_each_usual_form_of_id_is_recognised(open_store, form):
    body, _ = coverage_of(*open_store(), [{"agent": f"support_{IDS[form](n)}"} for n in range(300)])
    assert [each["attribute"] for each in body.get("ids_in_names", ())] == ["agent"]
    assert len(body["items"]) < 30


@pytest.mark.parametrize("attribute", ["service", "environment", "model"])
def test_the_attribute_that_holds_the_id_is_the_one_named(open_store, attribute):
    names = [f"shop-{IDS['hex'](n)}" for n in range(40)] * 3
    unnamed = attribute == "service"  # an agent without a name uses its service's name
    body, _ = coverage_of(
        *open_store(), [{attribute: n, "agent": n if unnamed else "support"} for n in names]
    )
    assert [(each["attribute"], each["names"]) for each in body.get("ids_in_names", ())] == [(attribute, 40)]
    assert len(body["items"]) == 1


def test_an_id_in_a_tools_name_is_named_in_the_report_of_analyze(fleet, capsys):
    fleet.send(*(Trace().llm().tool(f"fetch_{IDS['hex'](n)}").tool("search").root() for n in range(25)))
    analyze_report.print_text(fleet.store, fleet.settings)
    printed = " ".join(capsys.readouterr().out.split())
    for shown in ("25 tool names seem to hold an id", "Example: fetch_", "gen_ai.tool.name"):
        assert shown in printed


def test_a_fleet_of_many_real_agents_has_no_ids_reported(open_store):
    teams = ("billing", "search", "legal", "k8s", "s3", "web3", "payments2024", "facade", "emea", "apac")
    tasks = ("triage", "planner", "reviewer", "writer", "router", "gpt4o", "i18n", "critic")
    named = [f"{team}-{task}-v{version}" for team, task, version in product(teams, tasks, range(4))]
    numbered = [f"worker-{n}" for n in range(200)] * 3
    hosted = [f"asst_{IDS['base 62'](n)}" for n in range(30)] * 12
    languages = [f"translator-{a}{b}" for a, b in product("ghijklmn", repeat=2)]
    body, _ = coverage_of(
        *open_store(), [{"agent": name} for name in (*named, *numbered, *hosted, *languages)]
    )
    assert body["ids_in_names"] == []
    assert len(body["items"]) == 320 + 200 + 30 + 64


def test_ids_that_are_not_recognised_do_not_push_a_busier_agent_off_the_list(open_store):
    words = ["".join(letters) for letters in product("ghijklmnopq", repeat=3)]
    body, _ = coverage_of(*open_store(), [{"agent": name} for name in (*words, "triage", "triage")])
    assert (len(body["items"]), body["items"][-1]["agent"]) == (1000, "triage")
