import pytest

from fleetlens_analytics.detectors.environment.finder import FaultFinder
from testkit.environment_traffic import Traffic


def findings_after(*stretches, finder=None):
    finder, found = finder or FaultFinder(), {}
    for trials in stretches:
        finder.observe(trials)
        found |= {finding.id: finding for finding in finder.changed_findings()}
    return list(found.values())


def suspects_and_statuses(findings):
    return sorted((*finding.cohort.items(), finding.status) for finding in findings)


@pytest.mark.parametrize("before", [0, 1000])
@pytest.mark.parametrize("cause", [("node", "n2"), ("tool", "search"), ("provider", "openai")])
def test_a_fault_gets_one_finding_that_names_it_even_with_no_healthy_past(cause, before):
    traffic = Traffic(seed=1)
    assert suspects_and_statuses(findings_after(traffic.runs(before), traffic.runs(1000, {cause: 0.7}))) == [
        (cause, "active")
    ]


def test_a_fault_belongs_to_the_teams_of_all_the_runs_that_it_counts():
    runs = Traffic(seed=1).runs(1000, {("node", "n2"): 0.7})
    for run in runs:
        run.owners = {"tenant": ["failed" if run.blame.blocked_by else "healthy"], "service": [run.node]}
    (finding,) = findings_after(runs)
    assert finding.owners == {"tenant": ["failed", "healthy"], "service": ["n2"]}


def test_two_causes_get_a_finding_each():
    traffic, node, provider = Traffic(seed=2), ("node", "n1"), ("provider", "openai")
    stretches = (
        traffic.runs(500),
        traffic.runs(500, {node: 0.9}),
        traffic.runs(500, {node: 0.9, provider: 0.5}),
    )
    assert suspects_and_statuses(findings_after(*stretches)) == [(node, "active"), (provider, "active")]


def test_failures_with_nothing_in_common_are_blamed_on_the_agent():
    traffic = Traffic(seed=3, agents=1)
    calm = traffic.runs(1000)
    traffic.background = 0.3
    found = findings_after(calm, traffic.runs(100, scattered=True), traffic.runs(500, scattered=True))
    assert suspects_and_statuses(found) == [(("agent", "a0"), "active")]


@pytest.mark.parametrize("background", [0.01, 0.05, 0.15])
def test_a_steady_scattered_background_is_not_a_fault(background):
    assert findings_after(Traffic(seed=4, background=background).runs(4000)) == []


def test_one_session_that_keeps_retrying_is_not_a_fault():
    traffic = Traffic(seed=5)
    calm, retries = traffic.runs(1000), traffic.runs(60, {("provider", "openai"): 1})
    for trial in retries:
        trial.session_id = "one"
    assert findings_after(calm, retries) == []


def test_a_fault_ends_only_on_full_recovery_and_a_relapse_is_a_new_finding():
    traffic, node, finder = Traffic(seed=6), ("node", "n0"), FaultFinder()
    findings_after(traffic.runs(500), traffic.runs(500, {node: 1}), finder=finder)
    assert suspects_and_statuses(findings_after(traffic.runs(1000, {node: 0.4}), finder=finder)) == [
        (node, "active")
    ]
    [ended] = findings_after(traffic.runs(1000), finder=finder)
    assert (ended.status, ended.evidence["resolution"]) == ("resolved", "recovered")
    [again] = findings_after(traffic.runs(500, {node: 1}), finder=finder)
    assert (again.status, again.id != ended.id) == ("active", True)


def test_a_drained_node_ends_as_unused():
    traffic = Traffic(seed=7)
    bad = traffic.runs(500, {("node", "n0"): 1})
    [finding] = findings_after(bad, [trial for trial in traffic.runs(1500) if trial.node != "n0"])
    assert (finding.status, finding.evidence["resolution"]) == ("resolved", "unused")


def test_repeated_runs_and_a_restart_change_no_count():
    traffic, node = Traffic(seed=8), ("node", "n3")
    first, second = traffic.runs(300) + traffic.runs(300, {node: 0.8}), traffic.runs(600, {node: 0.8})
    [whole] = findings_after(first, first, second)
    [resumed] = findings_after(first, second, finder=FaultFinder(findings_after(first)))
    assert (resumed.id, resumed.evidence["failures"]) == (whole.id, whole.evidence["failures"])
    assert whole.evidence["failures"] <= sum(
        t.node == "n3" and bool(t.blame.blocked_by) for t in first + second
    )


def test_an_accepted_level_is_quiet_until_it_gets_worse():
    traffic, tool, finder = Traffic(seed=9), ("tool", "search"), FaultFinder()
    findings_after(traffic.runs(1000), traffic.runs(1500, {tool: 0.25}), finder=finder)
    [fault] = finder.active_faults().values()
    fault.accept()
    assert suspects_and_statuses(findings_after(traffic.runs(2000, {tool: 0.25}), finder=finder)) == [
        (tool, "resolved")
    ]
    worse = findings_after(traffic.runs(500, {tool: 1}), finder=finder)
    assert suspects_and_statuses(worse) == [(tool, "active"), (tool, "resolved")]
