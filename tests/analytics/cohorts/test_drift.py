import itertools
import random

import pytest

from fleetlens_core.clock import SECOND
from fleetlens_core.model.incident import Incident
from fleetlens_core.queries.summaries.judged_runs import suspect_cohorts
from fleetlens_core.settings import Settings
from testkit.api import api_client
from testkit.traces import START
from tests.support.chats import ANSWER, Chat
from tests.support.fleet import Fleet
from tests.support.pages import visit

pytestmark = pytest.mark.jobs("tracker", "drift", "incidents")

HOUR = 3600
V2 = {"agent": "support", "agent_version": "2"}


def usual(chat):
    return chat.use().say(ANSWER)


def thorough(chat):
    return chat.use().use("search").say(ANSWER * 3)


def send(fleet, count, behave, version, attributes=lambda number: {}, **chat):
    start = max(fleet.clock.now(), START)
    rng = random.Random(start)
    chats = [behave(Chat(at=start + number * 10 * SECOND, rng=rng, **chat)) for number in range(count)]
    fleet.clock.move_to(start + (count + 1) * 10 * SECOND)
    fleet.send(*(c.root({"gen_ai.agent.version": version, **attributes(n)}) for n, c in enumerate(chats)))
    fleet.advance(360, every=120)


def test_one_finding_says_all_that_moved_and_opens_no_incident(fleet):
    send(fleet, 60, usual, "1", resource={"service.version": "a"})
    send(fleet, 60, thorough, "2", resource={"service.version": "b"})
    [finding] = fleet.findings("drift")
    assert finding.summary == (
        "support behaves differently with agent version 2 than with 1: model calls per run rose from 2.0 to"
        " 3.0; tool calls per run rose from 1.0 to 2.0; characters in the final reply rose from 32.0 to 96.0;"
        " find_order's share of a run's tool calls fell from 100% to 50%; runs that call search rose from 0%"
        " to 100%. This does not show that it is worse."
    )
    assert (finding.evidence["came_with"], len(finding.examples)) == ({"service_version": "b"}, 3)
    assert finding.owners == {"agent": ["support"], "service": ["shop"]}
    assert fleet.store.select(Incident, "FROM incidents FINAL") == []
    assert suspect_cohorts(fleet.store) == [V2]
    client = api_client(fleet)
    for path in ("/findings?kind=drift", f"/findings/{finding.id}"):
        assert "runs that call search rose" in visit(client, path).text


def test_a_change_of_finish_reasons_or_a_fall_is_drift_too(fleet):
    def ends_with(reason, text):
        return lambda chat: chat.say(text, attributes={"gen_ai.response.finish_reasons": [reason]})

    send(fleet, 50, ends_with("length", ANSWER * 4), "1")
    send(fleet, 50, ends_with("stop", ANSWER), "2")
    [finding] = fleet.findings("drift")
    assert "final reply fell from 128 to 32.0" in finding.summary
    assert "finish reason length fell from 100% to 0%" in finding.summary


@pytest.mark.parametrize("attribute", ["task.category", pytest.param("tenant.id", marks=pytest.mark.system)])
def test_a_new_mix_of_work_is_not_drift(fleet, attribute):
    for version, easy, hard in (("1", 70, 15), ("2", 15, 70)):
        send(fleet, easy, usual, version, lambda _: {attribute: "easy"})
        send(fleet, hard, thorough, version, lambda _: {attribute: "hard"})
    assert fleet.findings("drift") == []


@pytest.mark.parametrize(("control", "findings"), [(usual, 1), (thorough, 0)])
def test_a_canary_is_not_blamed_for_a_change_that_its_control_shares(fleet, control, findings):
    def versions(number):
        return {"gen_ai.agent.version": "12"[number % 2]}

    behaviours = itertools.cycle([control, thorough])
    send(fleet, 60, usual, "1")
    send(fleet, 80, lambda chat: next(behaviours)(chat), "1", versions)
    assert len(fleet.findings("drift")) == findings


def test_a_reviewer_that_speaks_last_is_not_the_final_reply(fleet):
    def reviewed(chat):
        return chat.say(ANSWER * 3).say("APPROVED", attributes={"gen_ai.agent.name": "reviewer"})

    send(fleet, 50, lambda chat: chat.say(ANSWER * 3), "1")
    send(fleet, 50, reviewed, "2")
    [finding] = fleet.findings("drift")
    assert [each["what"] for each in finding.evidence["moved"]] == ["model calls per run"]


def test_a_small_change_is_not_drift(fleet):
    send(fleet, 60, lambda chat: chat.say(ANSWER * 10), "1")
    send(fleet, 60, lambda chat: chat.say(ANSWER * 11), "2")
    assert fleet.findings("drift") == []


def test_a_few_long_sessions_are_not_enough(fleet):
    send(fleet, 60, usual, "1")
    send(fleet, 60, thorough, "2", lambda number: {"session.id": f"s{number % 20}"})
    assert fleet.findings("drift") == []


@pytest.mark.system
@pytest.mark.parametrize(("later", "hours", "resolution"), [("2", 73, "normal"), ("1", 26, "unused")])
def test_it_survives_a_restart_and_ends_by_itself(fleet, later, hours, resolution):
    send(fleet, 40, usual, "1")
    send(fleet, 40, thorough, "2")
    [first] = fleet.findings("drift")
    fleet.restart()
    for _ in range(4):
        assert [(each.id, each.status) for each in fleet.findings("drift")] == [(first.id, "active")]
        fleet.clock.move_to(fleet.clock.now() + hours * HOUR * SECOND // 4)
        send(fleet, 1, thorough if later == "2" else usual, later)
    [ended] = fleet.findings("drift")
    assert (ended.status, ended.evidence["resolution"]) == ("resolved", resolution)
    assert (ended.detected_at, ended.examples) == (first.detected_at, first.examples)
    assert suspect_cohorts(fleet.store) == []


@pytest.mark.parametrize("store_content", [True, False])
def test_an_untagged_prompt_edit_comes_with_its_diff(fleet, store_content):
    redaction = Settings.model_validate({"redaction": {"store_content": store_content}}).redaction
    settings = fleet.settings.model_copy(update={"redaction": redaction})
    fleet = Fleet(settings, fleet.store, ("tracker", "variants", "drift"))
    prompt = "You answer questions about orders. Be polite to the customer. Never promise a refund."
    send(fleet, 80, usual, "1", system=prompt)
    send(fleet, 80, thorough, "1", system=prompt + " Always search the handbook first.")
    fleet.finish()
    [finding] = fleet.findings("drift")
    assert "prompt_variant" in finding.cohort
    assert "characters in the final reply rose" in finding.summary
    assert finding.summary.endswith("a changed prompt, with 1 sentence added.")
    assert ("handbook" in str(finding.evidence)) == store_content
