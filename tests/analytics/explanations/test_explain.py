import pytest

from fleetlens_analytics.explanations import wording
from fleetlens_analytics.explanations.explain import explain
from fleetlens_analytics.explanations.report import TraitKind
from fleetlens_core.clock import SECOND
from fleetlens_core.model.incident import Impact
from fleetlens_core.model.kinds import Kind
from fleetlens_core.queries import incidents
from tests.support.incidents import looping
from tests.support.releases import Shop

pytestmark = pytest.mark.jobs("tracker")


@pytest.fixture
def shop(fleet):
    return Shop(fleet)


def explained(shop):
    return explain(shop.fleet.store, shop.fleet.settings, shop.incident)


def test_a_tool_error_is_named_with_its_counts_release_and_victims_and_a_harmless_step_is_not(shop):
    shop.break_with("error", new_step=True)
    explanation = explained(shop)

    [cause] = explanation.shared.causes
    assert (cause.kind, cause.name, cause.value) == ("error", "book", "ValueError")
    assert cause.text == "invalid date {…} in <b>start</b>"
    assert (cause.bad.runs, cause.bad.out_of, cause.healthy.runs, cause.healthy.out_of) == (50, 60, 0, 130)
    assert cause.share_of_loss == pytest.approx(0.8)  # of the other half, a fifth fail
    [example] = [each for each in shop.hit if each.id == cause.example.trace_id]
    assert cause.example.span_id == example.spans[2].span_id.hex()
    assert explanation.summary.startswith("book fails with ValueError: 50 of 60 bad runs")
    assert [each.name for each in explanation.shared.also_changed] == ["app.build", "warm_cache"]

    loss, [release] = explanation.loss, explanation.releases
    assert (loss.runs, loss.bad_runs, loss.compared_runs, loss.expected_rate) == (100, 60, 100, 0.1)
    assert (release.value, release.previous, release.bad_runs, release.withdrawn) == ("v2", "v1", 60, False)
    assert explanation.affected.summary == "60 bad runs: 1 agent, 2 tenants, 12 users, 60 sessions."
    assert explanation.fix.state == "not_seen"


@pytest.mark.parametrize(
    ("fault", "expected"),
    [
        ("exception", ("error", "book", "KeyError", None)),
        ("skip", ("missing_step", "check_stock", None, None)),
        ("refusal", ("symptom", "refusal", None, None)),
        ("tenant", ("dimension", "tenant", "acme", None)),
        ("attribute", ("attribute", "app.locale", None, "tr-TR")),
        ("blank", ("result", "book", None, "[removed]")),
    ],
)
def test_each_kind_of_cause_ranks_first(shop, fault, expected):
    shop.break_with(fault)
    first = explained(shop).shared.causes[0]
    assert (first.kind, first.name, first.value, first.text) == expected
    assert not first.text or first.text not in first.summary


def test_an_error_comes_before_the_step_that_it_prevents_even_if_the_release_moved_both(shop):
    shop.break_with("abort", new_step=True)
    [cause] = explained(shop).shared.causes
    assert cause.summary == "check_stock fails"
    assert "The usual step book is missing" in [each.summary for each in cause.goes_with]


def test_when_every_run_fails_the_error_leads_and_not_what_comes_with_the_cohort(shop):
    shop.break_with("error", always=True)
    [cause] = explained(shop).shared.causes
    assert (cause.summary, cause.share_of_loss) == ("book fails with ValueError", None)
    assert "region" not in [each.name for each in cause.goes_with]


def test_a_loss_that_the_traces_do_not_show_has_no_cause(shop):
    shop.break_with("invisible", new_step=True)
    explanation = explained(shop)
    assert explanation.shared.causes == []
    assert explanation.summary.startswith("Nothing stands out.")


def test_a_rollback_is_called_a_fix_only_after_enough_healthy_runs(shop):
    shop.break_with("error")
    shop.serve("v1", runs=3)
    assert explained(shop).fix.state == "not_seen"
    shop.serve("v1", runs=57)
    fix = explained(shop).fix
    assert (fix.state, fix.runs, fix.bad_runs, fix.expected_bad_runs) == ("worked", 60, 6, 6)
    assert "since the rollback of prompt v2" in fix.summary


@pytest.mark.parametrize(("still_serving", "state"), [("v2", "partly_worked"), ("v3", "worked")])
def test_a_fix_has_only_partly_worked_while_the_faulty_release_still_serves(shop, still_serving, state):
    shop.break_with("error")
    shop.serve("v3", runs=60)
    shop.serve(still_serving, runs=60, fault="error" if still_serving == "v2" else None)
    shop.serve("v3", runs=10)
    assert explained(shop).fix.state == state


def test_a_release_that_the_healthy_runs_have_as_often_is_not_suspected(shop):
    shop.break_with("error")
    assert [each.suspected for each in explained(shop).releases] == [True]
    shop.serve("v1", fault="error")
    shop.change_incident(cohort={})
    assert [each.suspected for each in explained(shop).releases] == [False]


def test_a_step_whose_name_is_a_sentence_is_named_only_in_the_text():
    sentence = "Task: Jane asks about her divorce"
    assert sentence not in wording.trait(TraitKind.STEP, sentence, None)
    assert wording.left_out(TraitKind.STEP, sentence, None) == sentence


def test_a_later_release_with_the_same_fault_is_not_a_fix(shop):
    shop.break_with("error")
    shop.serve("v3", runs=60, fault="error")
    explanation = explained(shop)
    assert (explanation.fix.state, explanation.fix.bad_runs) == ("not_worked", 36)
    assert {each.value: each.after_incident_opened for each in explanation.releases} == {
        "v2": False,
        "v3": True,
    }


def test_without_stored_content_the_error_is_named_but_not_quoted(open_fleet):
    shop = Shop(open_fleet(redaction={"store_content": False}))
    shop.break_with("error")
    explanation = explained(shop)
    assert explanation.shared.causes[0].summary == "book fails with ValueError"
    assert "invalid date" not in explanation.model_dump_json()


def test_steps_that_have_expired_are_reported_and_are_not_taken_for_missing_ones(shop):
    shop.break_with("error")
    shop.fleet.store.command("TRUNCATE TABLE steps")
    explanation = explained(shop)
    assert [each for each in explanation.shared.causes if each.kind == "missing_step"] == []
    assert "Steps were not read for 200 of the 200 runs examined" in " ".join(explanation.notes)


def test_an_incident_that_is_not_about_bad_runs_says_so(shop):
    shop.break_with("error")
    for fields in ({"kind": Kind.NO_TRAFFIC}, {"kind": Kind.PIPELINE_FAULT}, {"impact": Impact(incidents=9)}):
        shop.change_incident(**fields)
        explanation = explained(shop)
        assert (explanation.loss, explanation.shared, explanation.notes) == (
            None,
            None,
            [explanation.summary],
        )


@pytest.mark.jobs("tracker", "incidents")
def test_the_bad_runs_of_a_loop_incident_are_those_with_its_findings_even_while_open(shop):
    fleet = shop.fleet
    shop.serve("v1", runs=40)
    fleet.send(looping(fleet.clock.now()))
    fleet.advance(6, every=2)
    [shop.incident] = incidents.matching(fleet.store, incidents.IncidentFilter(), {}, limit=5)
    assert explained(shop).summary == "With 1 bad run, it is too early to say what they share."

    fleet.send(*(looping(fleet.clock.now() - n * SECOND) for n in range(7)))
    fleet.advance(20, every=5)
    [shop.incident] = incidents.matching(fleet.store, incidents.IncidentFilter(), {}, limit=5)
    explanation = explained(shop)
    assert explanation.loss.bad_runs == shop.incident.impact.findings == 8
    assert explanation.shared.causes[0].name == "search"
    assert (explanation.loss.expected_rate, explanation.affected.agents.count) == (0, None)

    fleet.send(looping(fleet.clock.now()).root())
    fleet.advance(60, every=10)
    [shop.incident] = incidents.matching(fleet.store, incidents.IncidentFilter(), {}, limit=5)
    explanation = explained(shop)
    assert explanation.loss.bad_runs == shop.incident.impact.findings == 9
    assert explanation.affected.summary == "9 bad runs: at least 1 agent."
