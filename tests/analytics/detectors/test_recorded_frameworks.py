"""Every detector on runs recorded from real frameworks, assessed after each span."""

from datetime import UTC, datetime
from typing import NamedTuple

import pytest

from fleetlens_analytics.detectors.registry import assess_run, new_screens
from fleetlens_analytics.detectors.screens import ScreenContext
from fleetlens_core.clock import from_datetime
from fleetlens_core.model.learned import Learned
from fleetlens_core.model.run import Run, State
from fleetlens_core.settings import Settings
from testkit import datasets
from tests.support.shared import needs_data, scenarios
from tests.support.steps import no_detector_errors
from tests.support.truth import requests, truth

pytestmark = needs_data


class Moment(NamedTuple):
    """A run just after one of its spans has arrived."""

    run: Run
    findings: list
    screen_fired: bool


def replay(trace, settings, learned):
    """Return a moment for each span, and a last one for the closed run."""
    screens, context, moments = new_screens(), ScreenContext(settings, learned), []

    def add(view, screen_fired):
        findings = assess_run(view, settings, learned) if view.run.is_run else {}
        moments.append(Moment(view.run, list(findings.values()), screen_fired))

    for step, view in datasets.prefixes(trace, settings):
        add(view, screens.check(step, context))
    closed = datasets.view(trace, trace.steps, settings)
    closed.run.state = State.COMPLETE
    add(closed, screen_fired=False)
    return moments


@pytest.fixture(scope="module")
def replays():
    """Each scenario, with the moments of each of its traces."""
    settings, learned = Settings(), Learned()
    with no_detector_errors():
        return [
            (scenario, [replay(trace, settings, learned) for trace in scenario.traces])
            for scenario in datasets.scenarios(settings)
        ]


def loops_at(moment):
    return [finding for finding in moment.findings if finding.kind == "loop"]


def test_a_screen_fires_at_the_span_that_brings_each_finding(replays):
    fired = {}
    for scenario, traces in replays:
        for moment in (moment for moments in traces for moment in moments[:-1]):
            for finding in moment.findings:
                fired.setdefault((scenario.case, scenario.name, finding.id), moment.screen_fired)
    assert len(fired) > 20
    assert [key for key, value in fired.items() if not value] == []


def test_no_scenario_has_an_unexpected_finding_at_any_point(replays):
    for scenario, traces in replays:
        expected = {"context_risk"} | {kind for kind in ("loop", "context_exhausted") if scenario.truth[kind]}
        # Only the open runs are checked in scenarios that go wrong on purpose, as these may end in any way.
        healthy = expected == {"context_risk"}
        moments = [moment for each in traces for moment in (each if healthy else each[:-1])]
        kinds = {finding.kind for moment in moments for finding in moment.findings}
        assert kinds <= expected, (scenario.case, scenario.name)
        assert not healthy or not any(each[-1].run.measures.get("environment_failure") for each in traces)


def test_each_loop_with_content_is_one_finding_made_before_the_root_arrives(replays):
    looping = [
        (scenario, traces)
        for scenario, traces in replays
        if scenario.truth["loop"] and scenario.case not in datasets.CASES_WITHOUT_CONTENT
    ]
    assert looping
    for scenario, traces in looping:
        name = scenario.case, scenario.name
        assert sum(len(loops_at(moments[-2])) for moments in traces) == 1, name
        first = next(moment for moments in traces for moment in moments if loops_at(moment))
        assert not first.run.has_root, name
        if scenario.name in ("loop", "cycle"):
            assert loops_at(first)[0].loop_rounds <= 6, name


@pytest.mark.system
def test_the_whole_pipeline_finds_nothing_in_the_healthy_scenarios(fleet):
    healthy = [each for each in scenarios() if not (truth(each)["loop"] or truth(each)["context_exhausted"])]
    fleet.clock.move_to(from_datetime(datetime(2026, 12, 26, tzinfo=UTC)))  # when they were recorded
    fleet.send(*(path.read_bytes() for scenario in healthy for path in requests(scenario)))
    fleet.advance(7200, every=2400)
    assert len(fleet.runs()) >= len(healthy) > 0
    assert [finding for finding in fleet.findings() if finding.kind != "context_risk"] == []
    assert not any(run.measures.get("environment_failure") for run in fleet.runs())
