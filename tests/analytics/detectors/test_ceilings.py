import pytest
from pydantic import ValidationError

from fleetlens_analytics.detectors.ceilings import CeilingScreen, assess
from fleetlens_analytics.detectors.screens import ScreenContext
from fleetlens_core.clock import DAY, SECOND
from fleetlens_core.model.learned import Learned
from fleetlens_core.settings import Settings
from testkit.api import api_client
from testkit.traces import Trace
from tests.support.pages import visit
from tests.support.steps import steps_of, view_of

PRICES = {"priced": {"input_price": 100, "output_price": 0}}  # 1,000 tokens cost $0.10
TIERS = {"support": {"llm_calls": 6}, "small": {"llm_calls": 1}, "*": {"llm_calls": 3}}


def calls(count, trace=None, agent=None, **call):
    trace = trace or Trace()
    for _ in range(count):
        trace.llm(**{"model": "priced", "attributes": {"gen_ai.agent.name": agent}, **call})
    return trace


def assessed(trace, ceilings):
    settings = {"ceilings": ceilings, "models": PRICES}
    return assess(view_of(trace, **settings), Settings(**settings), Learned())


def passed(trace, ceilings=TIERS):
    return [finding.evidence["ceiling"] for finding in assessed(trace, ceilings).findings]


def working():
    trace = Trace()
    for n in range(5):
        calls(1, trace).tool("search", {"q": n}, f"page {n}")
    return trace


@pytest.mark.parametrize(
    ("name", "ceiling", "step", "summary"),
    [
        ("cost_usd", 0.3, 6, "The run cost $0.50. It passed its ceiling of $0.30 at chat priced."),
        ("tokens", 2040, 4, "The run used 5,100 tokens. It passed its ceiling of 2,040 tokens at chat"),
        ("llm_calls", 1, 2, "The run made 5 model calls. It passed its ceiling of 1 model call at chat"),
        ("tool_calls", 0, 1, "The run made 5 tool calls. It passed its ceiling of 0 tool calls at search."),
        ("duration", "7s", 7, "The run lasted 10 s. It passed its ceiling of 7 s at search."),
    ],
)
def test_the_finding_and_the_screen_point_at_the_one_step_that_goes_over(name, ceiling, step, summary):
    trace, ceilings = working(), {"*": {name: ceiling}}
    [finding] = assessed(trace, ceilings).findings
    assert (finding.subject, finding.confidence) == (name, "high")
    assert finding.span_id == trace.spans[step].span_id.hex()
    assert finding.summary.startswith(summary)
    screen, context = CeilingScreen(), ScreenContext(Settings(ceilings=ceilings, models=PRICES), Learned())
    assert [at for at, each in enumerate(steps_of(trace)) if screen.check(each, (), context)] == [step]


def test_an_agent_takes_from_the_star_only_what_it_does_not_mention():
    ceilings = {
        "support": {"llm_calls": 9, "tokens": None},
        "*": {"llm_calls": 1, "tokens": 1, "duration": 8},
    }
    assert passed(working().root(), ceilings) == [8]
    assert passed(calls(9, Trace("other")).root(), {"support": {"llm_calls": 1}}) == []


@pytest.mark.parametrize("entry", [{"cost": 1}, {"cost_usd": 0}, {"duration": "0s"}, {"llm_calls": -1}])
def test_a_ceiling_that_makes_no_sense_is_refused(entry):
    with pytest.raises(ValidationError):
        Settings(ceilings={"support": entry})


def test_a_run_that_may_be_any_agents_is_held_to_the_highest_ceiling():
    assert [passed(calls(count)) for count in (6, 7)] == [[], [6]]
    assert passed(calls(4, Trace("other")).root()) == [3]
    assert passed(calls(9), {"support": {"llm_calls": 6}}) == []


def test_an_open_run_is_held_to_the_ceiling_of_the_agent_that_its_calls_or_service_name():
    assert passed(calls(4, agent="other")) == [3]
    assert passed(calls(4, agent="support")) == []
    assert passed(calls(2, Trace(service="small"))) == [1]


def test_a_sub_agents_name_does_not_lower_the_ceiling():
    assert passed(calls(4, calls(1), agent="small")) == []
    assert passed(calls(4, calls(1, agent="support"), agent="small")) == []
    helper = {"gen_ai.operation.name": "invoke_agent", "gen_ai.agent.name": "helper"}
    assert passed(calls(4, parent="aa" * 8).span("invoke_agent helper", helper, span_id="aa" * 8)) == []


def test_a_known_part_is_enough_and_is_never_shown_as_the_whole():
    trace = calls(3, calls(1, model="unlisted"))
    [finding] = assessed(trace, {"*": {"cost_usd": 0.25}}).findings
    assert finding.summary.startswith("The run cost at least $0.30.")
    under = assessed(trace, {"*": {"cost_usd": 1}})
    assert (under.findings, under.gaps) == ([], ["unchecked_ceiling"])
    [finding] = assessed(calls(1, trace, tokens_in=None), {"*": {"tokens": 10}}).findings
    assert finding.evidence["at_least"]
    assert assessed(working(), {"*": {"cost_usd": 1, "tokens": 10**6, "tool_calls": 9}}).gaps == []


def test_a_hosted_agents_own_token_counts_are_used():
    usage = {"gen_ai.usage.input_tokens": 900, "gen_ai.usage.output_tokens": 200}
    trace = calls(2, tokens_in=None, tokens_out=None).root(usage)
    [finding] = assessed(trace, {"*": {"tokens": 1000}}).findings
    assert (finding.span_id, finding.evidence["at_least"]) == (trace.root_id, False)


@pytest.mark.jobs("tracker", "incidents")
def test_a_harness_sees_the_ceiling_while_the_run_is_open_and_an_incident_opens(open_fleet):
    fleet = open_fleet(ceilings=TIERS)
    client, trace = api_client(fleet), calls(6, agent="support")
    fleet.send(trace)
    assert client.get(f"/api/v1/runs/{trace.id}").json()["ceilings_passed"] == []
    fleet.send(calls(1, trace, agent="support"))
    run = client.get(f"/api/v1/runs/{trace.id}").json()
    assert (run["state"], run["finding_kinds"]) == ("open", ["ceiling_passed"])
    assert run["ceilings_passed"] == [
        {"name": "llm_calls", "value": 7, "ceiling": 6, "at_least": False}
        | {"span_id": trace.last_id, "finding_id": run["finding_ids"][0]}
    ]
    fleet.advance(10)
    [incident] = client.get("/api/v1/incidents").json()["items"]
    assert incident["title"] == "support: Runs are passing their ceiling of model calls"
    for page in (f"/incidents/{incident['id']}", f"/runs/{trace.id}"):
        assert "It passed its ceiling of 6 model calls" in visit(client, page).text


@pytest.mark.jobs("tracker")
def test_a_run_that_dies_before_naming_its_agent_is_not_held_to_the_star(open_fleet):
    fleet = open_fleet(ceilings=TIERS)
    fleet.send(trace := calls(5))
    fleet.finish()
    assert (fleet.run(trace).state, fleet.findings("ceiling_passed")) == ("incomplete", [])


@pytest.mark.jobs("tracker", "baselines")
def test_a_services_earlier_runs_tell_the_agent_of_an_open_run(open_fleet):
    fleet = open_fleet(ceilings={"support": {"llm_calls": 2}, "research": {"llm_calls": 9}})

    def complete(agent, service, count=20):
        fleet.send(
            *(calls(1, Trace(agent, service=service, at=fleet.clock.now())).root() for _ in range(count))
        )
        fleet.advance(120, every=40)

    def is_flagged(**call):
        fleet.send(trace := calls(3, Trace(at=fleet.clock.now()), **call))
        return "ceiling_passed" in fleet.run(trace).finding_kinds

    complete("support", "shop")
    assert not is_flagged()  # it may be the first run of `research`
    complete("research", "lab")
    assert is_flagged()
    complete("weekly", "shop", 5)
    fleet.advance(2 * DAY / SECOND)
    complete("support", "shop")
    assert not is_flagged()  # `weekly` has no ceiling
    assert is_flagged(agent="support")


@pytest.mark.jobs("tracker")
def test_coverage_shows_the_ceilings_that_cannot_be_checked(open_fleet):
    fleet = open_fleet(ceilings={"support": {"cost_usd": 1}, "suport": {"tokens": 5}, "*": {"llm_calls": 5}})
    fleet.send(calls(2, model="unlisted").root())
    client = api_client(fleet)
    report = client.get("/api/v1/coverage").json()
    assert report["unused_ceilings"] == ["suport"]
    blinds = {spot["gap"]: spot["blinds"] for spot in report["items"][0]["blind_spots"]}
    assert blinds["unchecked_ceiling"] == ["ceiling_passed"]
    assert "suport" in visit(client, "/coverage").text
    assert client.get("/api/v1/coverage?agent=support").json()["unused_ceilings"] == []
