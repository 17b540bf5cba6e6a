import random

import pytest

from fleetlens_core.clock import SECOND
from fleetlens_core.model.incident import Incident
from fleetlens_core.settings.symptoms import SymptomSettings
from testkit.traces import START
from tests.support.chats import ANSWER, REFUSAL, Chat


@pytest.mark.jobs("tracker", "baselines", "cohorts", "incidents")
def test_a_release_that_raises_several_symptoms_is_one_incident(fleet):
    rng, traces = random.Random(1), []
    for number in range(600):
        is_new = number >= 400 and rng.random() < 0.4
        chat = Chat(at=START + number * 10 * SECOND, rng=rng)
        if is_new and rng.random() < 0.8:
            # Neither symptom covers all the bad runs, so `symptom_rate` rises most and gives the title.
            chat = chat.use().say(REFUSAL) if rng.random() < 0.5 else chat.say(ANSWER)
        else:
            chat = chat.use().say(ANSWER)
        traces.append(chat.root({"gen_ai.agent.version": "2" if is_new else "1", "session.id": f"s{number}"}))
    fleet.advance(6100)
    fleet.send(*traces)
    fleet.finish()
    metrics = {finding.metric for finding in fleet.findings("cohort_regression")}
    assert metrics == {"symptom_rate", "symptom:refusal", "symptom:no_tool_used"}
    [incident] = fleet.store.select(Incident, "FROM incidents FINAL")
    assert incident.title.startswith("support: Agent version 2 raised the share of runs with a symptom from")


@pytest.mark.jobs("tracker", "cohorts")
def test_adding_a_symptom_that_healthy_runs_have_is_not_a_regression(fleet):
    rng = random.Random(1)

    def send_runs():
        start = fleet.clock.now()
        fleet.clock.move_to(start + 4100 * SECOND)
        chats = [Chat(at=start + number * 10 * SECOND, rng=rng) for number in range(400)]
        chats = [chat.use("open_ticket" if rng.random() < 0.4 else "find_order") for chat in chats]
        fleet.send(*(chat.say(ANSWER).root() for chat in chats))
        fleet.advance(900, every=300)

    send_runs()
    changed = SymptomSettings.model_validate({"custom": {"ticket": {"tool": "open_ticket"}}})
    object.__setattr__(fleet.settings, "symptoms", changed)
    fleet.restart()
    send_runs()
    assert sum(run.measures["symptom_rate"] for run in fleet.runs()) > 100
    assert fleet.findings("cohort_regression") == []
