import gzip

from fleetlens_analytics.symptoms.assess import add_symptoms
from fleetlens_core.model.learned import Learned
from fleetlens_core.model.run import State
from fleetlens_core.model.symptom import symptoms_in
from fleetlens_core.settings import Settings
from testkit import datasets
from tests.support.shared import needs_data

pytestmark = needs_data

SETTINGS = Settings()


def closed_run(trace):
    view = datasets.view(trace, trace.steps, SETTINGS)
    view.run.state = State.COMPLETE
    add_symptoms(view.run, view, [], SETTINGS.symptoms, Learned())
    return view.run


def test_no_frameworks_run_gets_a_wrong_symptom_and_unknown_ones_have_a_gap():
    known = set()
    for scenario in datasets.scenarios(SETTINGS):
        for run in filter(lambda run: run.is_run, map(closed_run, scenario.traces)):
            symptoms = symptoms_in(run.measures)
            assert not symptoms, (scenario.case, scenario.name)
            if symptoms is None:
                assert run.orphans or "no_reply_content" in run.gaps, (scenario.case, scenario.name)
            elif scenario.name == "healthy":
                known.add(scenario.case)
    assert len(known) == 14 - len(datasets.CASES_WITHOUT_CONTENT)


def test_healthy_runs_that_look_stuck_have_no_symptom():
    found = {}
    for path in datasets.DATA.glob("stuck/ok_*"):
        with gzip.open(path) as lines:
            found[path.name] = [symptoms_in(closed_run(t).measures) for t in datasets.read(lines, SETTINGS)]
    assert found
    assert found == {name: [[]] for name in found}
