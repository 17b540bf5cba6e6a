import pytest

from benchmarks.environment import Traffic
from fleetlens_analytics.detectors.environment.watch import Watch


def watched(*stretches, watch=None):
    watch, found = watch or Watch(), {}
    for trials in stretches:
        watch.observe(trials)
        found |= {finding.id: finding for finding in watch.news()}
    return list(found.values())


def standing(findings):
    return sorted((*finding.cohort.items(), finding.status) for finding in findings)


@pytest.mark.parametrize("before", [0, 1000])
@pytest.mark.parametrize("cause", [("node", "n2"), ("tool", "search"), ("provider", "openai")])
def test_a_fault_gets_one_finding_that_names_it_even_with_no_healthy_past(cause, before):
    traffic = Traffic(seed=1)
    assert standing(watched(traffic.runs(before), traffic.runs(1000, {cause: 0.7}))) == [(cause, "active")]


def test_two_causes_get_a_finding_each():
    traffic, node, provider = Traffic(seed=2), ("node", "n1"), ("provider", "openai")
    stretches = (
        traffic.runs(500),
        traffic.runs(500, {node: 0.9}),
        traffic.runs(500, {node: 0.9, provider: 0.5}),
    )
    assert standing(watched(*stretches)) == [(node, "active"), (provider, "active")]


def test_a_rise_with_nothing_in_common_is_the_agents():
    traffic = Traffic(seed=3, agents=1)
    calm = traffic.runs(1000)
    traffic.background = 0.3
    found = watched(calm, traffic.runs(100, scattered=True), traffic.runs(500, scattered=True))
    assert standing(found) == [(("agent", "a0"), "active")]


@pytest.mark.parametrize("background", [0.01, 0.05, 0.15])
def test_a_steady_scattered_background_is_no_fault(background):
    assert watched(Traffic(seed=4, background=background).runs(8000)) == []


def test_one_session_that_keeps_retrying_is_no_fault():
    traffic = Traffic(seed=5)
    calm, retries = traffic.runs(1000), traffic.runs(60, {("provider", "openai"): 1})
    for trial in retries:
        trial.session_id = "one"
    assert watched(calm, retries) == []


def test_it_ends_on_evidence_and_not_when_it_eases_and_a_relapse_is_a_new_finding():
    traffic, node, watch = Traffic(seed=6), ("node", "n0"), Watch()
    watched(traffic.runs(500), traffic.runs(500, {node: 1}), watch=watch)
    assert standing(watched(traffic.runs(1000, {node: 0.4}), watch=watch)) == [(node, "active")]
    [ended] = watched(traffic.runs(1000), watch=watch)
    assert (ended.status, ended.evidence["resolution"]) == ("resolved", "recovered")
    [again] = watched(traffic.runs(500, {node: 1}), watch=watch)
    assert (again.status, again.id != ended.id) == ("active", True)


def test_a_drained_node_ends_as_unused():
    traffic = Traffic(seed=7)
    bad = traffic.runs(500, {("node", "n0"): 1})
    [finding] = watched(bad, [trial for trial in traffic.runs(1500) if trial.node != "n0"])
    assert (finding.status, finding.evidence["resolution"]) == ("resolved", "unused")


def test_repeated_runs_and_a_restart_change_no_count():
    traffic, node = Traffic(seed=8), ("node", "n3")
    first, second = traffic.runs(300) + traffic.runs(300, {node: 0.8}), traffic.runs(600, {node: 0.8})
    [whole] = watched(first, first, second)
    [resumed] = watched(first, second, watch=Watch(watched(first)))
    assert (resumed.id, resumed.evidence["failures"]) == (whole.id, whole.evidence["failures"])
    assert whole.evidence["failures"] <= sum(t.node == "n3" and bool(t.blame.blow) for t in first + second)


def test_an_accepted_level_is_quiet_until_it_gets_worse():
    traffic, tool, watch = Traffic(seed=9), ("tool", "search"), Watch()
    watched(traffic.runs(1000), traffic.runs(1500, {tool: 0.25}), watch=watch)
    [fault] = watch.standing().values()
    fault.accept()
    assert standing(watched(traffic.runs(2000, {tool: 0.25}), watch=watch)) == [(tool, "resolved")]
    worse = watched(traffic.runs(500, {tool: 1}), watch=watch)
    assert standing(worse) == [(tool, "active"), (tool, "resolved")]
