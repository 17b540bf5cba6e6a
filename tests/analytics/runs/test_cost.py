"""What a run costs, and how sure its figures are."""

import pytest
from msgspec.structs import replace

from fleetlens_analytics.detectors.registry import assess_run
from fleetlens_core.clock import DAY
from fleetlens_core.model.learned import Learned
from fleetlens_core.settings import Settings
from tests.support.built_steps import NONE, llm, root, step, tool
from tests.support.steps import assembled, no_detector_errors

MINE = {"mine": {"input_price": 1, "output_price": 10}}
SONNET = "claude-sonnet-4-5"


def call(span_id="a", start=1, tokens=(40_000, 2000), **fields):
    """On gpt-5 it costs $0.07."""
    return llm(span_id, start, start + 1, tokens, **{"model": "gpt-5", "cache_read_tokens": 0, **fields})


def cost(*spans, top=None, **settings):
    run = assembled([top or root(), *spans], **settings).run
    return run.cost_usd and round(run.cost_usd, 6), run.bounds.get("cost_usd")


def test_a_stated_cost_wins_over_the_list_and_needs_no_counts():
    assert cost(call(stated_cost=0.5), call("b", 3, NONE, stated_cost=0.25)) == (0.75, None)


def test_a_stated_zero_is_not_a_price():
    assert cost(call(stated_cost=0)) == (0.07, None)
    assert cost(call(stated_cost=0, model="mine")) == (None, "unknown")


def test_the_users_price_wins_over_a_stated_cost():
    assert cost(call(stated_cost=0.5, model="mine"), models=MINE) == (0.06, None)


def test_an_agents_stated_cost_is_never_added_to_what_is_below_it():
    top, helper = root(stated_cost=1), step("s", "agent", 2, 9, stated_cost=0.4)
    assert cost(tool("t", 1, 2), top=top) == cost(helper, top=top) == (1, None)
    assert cost(call(), helper, call("b", 3, parent="s", model="mine"), top=top) == (1, None)
    assert cost(call(stated_cost=0.3), call("b", 3), top=top) == (1, None)
    assert cost(call(stated_cost=0.3), call("b", 3, stated_cost=0.7), top=top) == (1, None)
    assert cost(call(), helper, call("b", 3, parent="s")) == (0.47, None)


def test_a_stated_total_is_shared_among_its_calls():
    costs = assembled([root(stated_cost=1), call(), call("b", 3)]).costs
    assert costs == pytest.approx({"a": 0.5, "b": 0.5})


def test_a_hosted_sub_agents_total_is_added_unless_its_calls_are_elsewhere_in_the_trace():
    hosted = step(
        "s", "agent", 3, 9, model="gpt-5", input_tokens=40_000, output_tokens=2000, cache_read_tokens=0
    )
    run = assembled([root(), call(), hosted]).run
    assert (run.input_tokens, run.llm_calls, run.bounds["llm_calls"]) == (80_000, 1, "at_least")
    assert cost(call(start=4), hosted) == (0.07, None)


def test_a_total_is_not_priced_as_one_long_prompt():
    top = root(model="gemini-2.5-pro", input_tokens=400_000, output_tokens=0, cache_read_tokens=0)
    assert cost(top=top) == (0.5, "at_least")


def test_cache_writes_for_an_hour_cost_more():
    writes = {"tokens": (60_000, 0), "cache_write_tokens": 60_000, "hour_cache_write_tokens": 40_000}
    assert cost(call(model=SONNET, **writes)) == (0.315, None)
    assert cost(call(model="mine", **writes), models=MINE) == (0.06, "at_least")
    priced = {"mine": MINE["mine"] | {"hour_cache_write_price": 2}}
    assert cost(call(model="mine", **writes), models=priced) == (0.1, None)


@pytest.mark.parametrize(
    ("model", "tier", "expected"),
    [
        ("gpt-5", "default", (0.07, None)),
        ("gpt-5", "flex", (0.035, None)),
        ("gpt-5", "batch", (0.035, None)),
        ("gpt-5", "priority", (0.14, None)),
        (SONNET, "batch", (0.075, None)),
        ("gpt-5", "scale", (0.07, "estimate")),
        ("gpt-4o", "flex", (0.12, "at_most")),
        (SONNET, "priority", (0.15, "at_least")),
        ("mine", "flex", (0.06, "at_most")),
    ],
)
def test_a_service_tier_has_its_own_price_or_else_a_bound(model, tier, expected):
    assert cost(call(model=model, service_tier=tier), models=MINE) == expected


def test_a_call_from_before_the_list_checked_a_tier_gets_its_price():
    old = call(service_tier="flex")
    assert cost(replace(old, started_at=old.started_at - 200 * DAY)) == (0.035, None)


def test_the_settings_price_a_tier():
    models = {"gpt-4o": {"tier_factors": {"flex": 0.25}}}
    assert cost(call(model="gpt-4o", service_tier="flex"), models=models) == (0.03, None)


def test_a_cost_without_cache_counts_is_an_upper_bound_only_if_the_prompt_could_be_cached():
    assert cost(call(cache_read_tokens=None)) == (0.07, "at_most")
    assert cost(call(tokens=(800, 0), cache_read_tokens=None)) == (0.001, None)
    assert cost(call(model="mine", cache_read_tokens=None), models=MINE) == (0.06, None)
    assert cost(call(cache_read_tokens=None), call("b", 3)) == (0.14, None)


def test_a_sum_over_some_calls_is_a_lower_bound_and_both_doubts_make_an_estimate():
    run = assembled([root(), call(), call("b", 3, (500, None))]).run
    assert run.bounds == {"output_tokens": "at_least", "cost_usd": "at_least"}
    assert cost(call(cache_read_tokens=None), llm("b", 3, 4, NONE)) == (0.07, "estimate")
    assert assembled([call()]).run.bounds["llm_calls"] == "at_least"


def findings(spans, **values):
    view = assembled([root(agent="a"), *spans], **values)
    with no_detector_errors():
        return view.run, list(assess_run(view, Settings.model_validate(values), Learned()).values())


def test_an_upper_bound_over_the_ceiling_neither_stops_the_run_nor_alerts():
    run, [finding] = findings([call(cache_read_tokens=None)], ceilings={"a": {"cost_usd": 0.05}})
    assert finding.informational
    assert "between $0.025 and $0.07" in finding.summary
    assert "ceilings_passed" not in run.details
    assert "unchecked_ceiling" in run.gaps


def test_a_ceiling_is_passed_once_even_a_fully_cached_run_would_pass_it():
    calls = [call(f"c{n}", 2 * n, cache_read_tokens=None) for n in range(3)]
    run, [finding] = findings(calls, ceilings={"a": {"cost_usd": 0.05}})
    assert (finding.informational, finding.span_id) == (False, "c2")
    assert finding.summary.startswith("The run cost at least $0.075.")
    assert run.details["ceilings_passed"]


def test_a_ceiling_on_calls_cannot_be_checked_against_a_total():
    hosted = step("s", "agent", 3, 9, input_tokens=40_000, output_tokens=2000)
    run, found = findings([hosted], ceilings={"a": {"llm_calls": 1, "tokens": 1000}})
    assert [(finding.subject, finding.span_id) for finding in found] == [("tokens", "s")]
    assert "unchecked_ceiling" in run.gaps


@pytest.mark.parametrize("reason", ["stop", "length"])
def test_a_whole_loops_usage_says_nothing_about_its_context(reason):
    loop = llm("loop", 1, 20, (127_000, 900), finish_reason=reason)
    assert findings([loop])[1]
    assert findings([loop, tool("t", 4, 5, parent="loop")])[1] == []
