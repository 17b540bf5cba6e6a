import json
import random

import pytest

from fleetlens_analytics.alerts.excerpt import prompt_diff
from fleetlens_analytics.erasure.job import request_erasure
from fleetlens_core.clock import DAY, HOUR, SECOND
from fleetlens_core.model.erasure import Target
from fleetlens_core.model.incident import Incident
from fleetlens_core.model.kinds import Kind
from fleetlens_core.model.prompt import readable
from fleetlens_core.queries.prompts import variants_of_agent
from testkit.api import api_client
from testkit.prompts import name
from testkit.traces import Trace

pytestmark = pytest.mark.jobs("tracker", "variants")

OLD = "You are the support agent of a shop, helping {name}. Refund up to $50 without asking for a receipt."
NEW = OLD.replace("$50", "$500")
RNG = random.Random(0)
SEARCH = {"name": "search", "description": "Find articles.", "parameters": {"type": "object", "title": "Q"}}
REFUND = {"name": "refund", "description": "Pay money back.", "parameters": {}}


def make(at, *prompts, agent="support", call=None, root=None, score=None):
    trace = Trace(agent, at=at)
    for prompt in prompts:
        attributes = {
            "gen_ai.system_instructions": prompt.format(name=name(RNG)),
            "gen_ai.input.messages": json.dumps([{"role": "user", "content": "Hello"}]),
        }
        trace.llm(text="Done.", attributes=attributes | (call or {}))
    return trace.root(root, scores=None if score is None else {"solved": int(score)})


def send(fleet, prompt, count, **options):
    traces = [make(fleet.clock.now() - (count - n) * SECOND // 100, prompt, **options) for n in range(count)]
    fleet.send(*traces)
    fleet.advance(40, every=20)
    return traces


def variants(fleet, traces):
    ids = {trace.id for trace in traces}
    return {run.dimensions.get("prompt_variant") for run in fleet.runs() if run.trace_id in ids}


def test_the_first_runs_have_no_variant_until_enough_sessions_show_it(fleet):
    first = send(fleet, OLD, 3)
    assert variants(fleet, first) == {None}
    [old] = variants(fleet, first + send(fleet, OLD, 40))
    edited = send(fleet, NEW, 2)
    assert variants(fleet, edited) == {None}
    fleet.restart()
    [new] = variants(fleet, edited + send(fleet, NEW, 3))
    assert len({old, new} - {None}) == 2
    fleet.restart()
    assert variants(fleet, send(fleet, OLD, 1)) == {old}
    assert variants(fleet, first) == {old}


def test_one_edit_in_two_agents_is_one_release(fleet):
    ids = []
    for agent in ("support", "billing"):
        send(fleet, f"Your team is {agent}. {OLD}", 30, agent=agent)
        ids += variants(fleet, send(fleet, f"Your team is {agent}. {NEW}", 8, agent=agent))
    assert ids[0] == ids[1] is not None


def genai_tools(*tools, **formatting):
    return {"gen_ai.tool.definitions": json.dumps(tools, **formatting)}


def flat_tools(*tools, **formatting):
    wrapped = (json.dumps({"type": "function", "function": each}, **formatting) for each in tools)
    return {f"llm.tools.{n}.tool.json_schema": each for n, each in enumerate(wrapped)}


@pytest.mark.parametrize("tools", [genai_tools, flat_tools])
def test_a_tools_description_counts_but_not_the_order_or_the_formatting(fleet, tools):
    [old] = variants(fleet, send(fleet, OLD, 30, call=tools(SEARCH, REFUND)))
    assert variants(fleet, send(fleet, OLD, 8, call=tools(REFUND, SEARCH, indent=2, sort_keys=True))) == {old}
    changed = tools(SEARCH | {"description": "Find nothing."}, REFUND)
    [new] = variants(fleet, send(fleet, OLD, 8, call=changed))
    answer = api_client(fleet.settings, fleet.store).get("/api/v1/prompt-variants?agent=support").json()
    assert [each["id"] for each in answer["items"]] == [new, old]
    assert answer["items"][0]["edits"] == [
        {"removed": "Tool search: Find articles.", "added": "Tool search: Find nothing."}
    ]


def test_a_template_is_redacted(fleet):
    send(fleet, f"{OLD} Use the key sk-abcdefghijklmnopqrstuvwxyz.", 10)
    [template] = variants_of_agent(fleet.store, "support").templates
    assert readable(template) == OLD.format(name="{…}") + " Use the key [REDACTED]."


def test_without_content_variants_work_and_no_word_is_spooled_or_stored(open_fleet):
    fleet = open_fleet(redaction={"store_content": False})
    [old], [new] = variants(fleet, send(fleet, OLD, 30)), variants(fleet, send(fleet, NEW, 8))
    assert len({old, new} - {None}) == 2
    [spooled] = fleet.simulation._loader.prepare([fleet.record(make(fleet.clock.now(), OLD))])
    stored = [fleet.store.rows(f"SELECT * FROM {table}") for table in ("prompts", "prompt_variants")]
    assert all(stored)
    assert not [word for word in ("Refund", "receipt", "$50") if word in f"{stored} {spooled.derived}"]


@pytest.mark.parametrize("limit", ["max_per_agent", "max_total"])
def test_at_the_limit_a_new_prompt_has_no_variant_until_an_old_one_is_idle(open_fleet, limit):
    fleet = open_fleet(prompt_variants={limit: 2})
    send(fleet, OLD, 30)
    [second] = variants(fleet, send(fleet, NEW, 30))
    third = OLD.replace("Refund", "Pay")
    assert variants(fleet, send(fleet, third, 8)) == {None}
    assert "Limit reached" in api_client(fleet.settings, fleet.store).get("/prompts").text
    fleet.advance(DAY // SECOND + 60)
    [new] = variants(fleet, send(fleet, third, 8))
    assert [each.id for each in variants_of_agent(fleet.store, "support").variants] == [second, new]


def test_switched_off_it_stores_no_prompt(open_fleet):
    fleet = open_fleet(prompt_variants={"enabled": False})
    assert variants(fleet, send(fleet, OLD, 10)) == {None}
    assert not fleet.store.rows("SELECT 1 FROM prompts")


@pytest.mark.jobs("tracker", "variants", "erasure")
def test_prompts_are_erased_with_their_trace_and_dropped_after_the_hot_window(fleet):
    first, second = send(fleet, OLD, 2)
    request_erasure(fleet.store, Target.TRACE, first.id)
    fleet.advance(60)
    assert fleet.store.rows("SELECT trace_id FROM prompts") == [(second.id,)]
    fleet.advance(8 * 3600)
    assert not fleet.store.rows("SELECT 1 FROM prompts")


def roll_out(fleet, run):
    """Send five hours at once, as a backfill does. `run(at, is_new)` makes a trace."""
    start = fleet.clock.now()
    fleet.clock.move_to(start + 5 * HOUR)
    fleet.send(*(run(start + n * 30 * SECOND, n > 400 and RNG.random() < 0.4) for n in range(590)))
    fleet.finish()
    return fleet.findings(Kind.COHORT_REGRESSION)


def bad_edit(at, is_new, root=None):
    return make(at, NEW if is_new else OLD, root=root, score=RNG.random() < (0.2 if is_new else 0.9))


@pytest.mark.jobs("tracker", "variants", "cohorts", "incidents")
def test_a_bad_edit_is_named_and_its_text_stays_out_of_the_summary(fleet):

    [finding] = roll_out(fleet, bad_edit)
    change = finding.evidence["prompt_change"]
    assert finding.cohort == {"prompt_variant": change["variant"]}
    assert finding.evidence["compared_with"] == {"prompt_variant": [change["previous"]]}
    assert [edit["added"] for edit in change["edits"]] == ["Refund up to $500 without asking for a receipt."]
    assert finding.summary.endswith("These runs have a changed prompt, with 1 sentence changed.")
    [incident] = fleet.store.select(Incident, "FROM incidents FINAL")
    assert "Refund" not in f"{incident} {fleet.store.rows('SELECT * FROM notifications')}"
    assert "+ Refund up to $500" in prompt_diff(fleet.store, incident)
    client = api_client(fleet.settings, fleet.store)
    for page in (f"/incidents/{incident.id}", f"/findings/{finding.id}", "/prompts"):
        assert "<ins>+ Refund up to $500" in client.get(page).text


@pytest.mark.system
@pytest.mark.jobs("tracker", "variants", "cohorts")
def test_a_tag_on_the_same_runs_is_named_with_the_diff_and_no_later(open_fleet):
    found = []
    for enabled in (True, False):
        RNG.seed(1)
        fleet = open_fleet(prompt_variants={"enabled": enabled})
        found += roll_out(fleet, lambda at, new: bad_edit(at, new, {"gen_ai.prompt.version": f"v{new:d}"}))
    with_variants, without = found
    assert with_variants.cohort == without.cohort == {"prompt_version": "v1"}
    assert with_variants.detected_at <= without.detected_at
    assert "$500" in with_variants.evidence["prompt_change"]["edits"][0]["added"]


@pytest.mark.jobs("tracker", "variants", "cohorts")
def test_a_harmless_edit_of_a_critic_that_sees_only_hard_tasks_is_no_regression(fleet):
    critic = "Check the draft with care, and reject every claim that has no source."

    def run(at, is_new):
        if RNG.random() < 0.6:
            return make(at, OLD, score=RNG.random() < 0.95)
        return make(at, OLD, critic.replace("every", "each") if is_new else critic, score=RNG.random() < 0.3)

    assert roll_out(fleet, run) == []
    assert len({run.dimensions.get("prompt_variant") for run in fleet.runs()}) == 3  # with None
