import random

import pytest

from fleetlens_core.clock import SECOND
from fleetlens_core.model.incident import Incident
from testkit.traces import START
from tests.support.chats import ANSWER, REFUSAL, Chat


@pytest.mark.jobs("tracker", "baselines", "cohorts", "incidents")
def test_a_release_that_raises_several_symptoms_is_one_incident(fleet):
    rng, traces = random.Random(1), []
    for number in range(600):
        is_new = number >= 400 and rng.random() < 0.4
        chat = Chat(at=START + number * 10 * SECOND, rng=rng)
        chat = chat.say(REFUSAL) if is_new and rng.random() < 0.7 else chat.use().say(ANSWER)
        traces.append(chat.root({"gen_ai.agent.version": "2" if is_new else "1", "session.id": f"s{number}"}))
    fleet.advance(6100)
    fleet.send(*traces)
    fleet.finish()
    metrics = {finding.metric for finding in fleet.findings("cohort_regression")}
    assert metrics == {"symptom_rate", "symptom:refusal", "symptom:no_tool_used"}
    [incident] = fleet.store.select(Incident, "FROM incidents FINAL")
    assert incident.title == "support: More runs with a symptom for agent_version=2"
