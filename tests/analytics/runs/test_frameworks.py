import random
from datetime import UTC, datetime
from pathlib import Path

import msgspec
import pytest

from fleetlens_core.clock import from_datetime
from tests.support import shared
from tests.support.truth import differences, requests, truth

pytestmark = pytest.mark.jobs("tracker", "links")

SAMPLES = sorted(path.parent for path in Path(__file__).parents[2].glob("samples/frameworks/*/*/truth.json"))
SHOW_STEP_LIMIT_WITHOUT_ERROR = ("strands", "vercel_ai_v6", "smolagents_openinference")
RECORDED = from_datetime(datetime(2026, 12, 26, tzinfo=UTC))


def replay(fleet, scenarios, *, batches, seed):
    """Send the requests in a random order, a tenth of them twice, and return the runs."""
    fleet.clock.move_to(RECORDED)
    bodies = [path.read_bytes() for scenario in scenarios for path in requests(scenario)]
    rng = random.Random(seed)
    bodies += rng.sample(bodies, len(bodies) // 10)
    rng.shuffle(bodies)
    for batch in range(batches):
        fleet.send(*bodies[batch::batches])
    fleet.advance(2)
    return [msgspec.to_builtins(run) for run in fleet.runs()]


def test_the_samples_give_their_true_counts_in_any_order(fleet):
    assert len(SAMPLES) >= 5
    assert differences(SAMPLES, replay(fleet, SAMPLES, batches=4, seed=1)) == {}


@pytest.mark.system
@shared.needs_data
def test_every_scenario_gives_its_true_counts_and_outcome_in_any_order(fleet):
    runs = replay(fleet, shared.scenarios(), batches=4, seed=3)
    assert differences(shared.scenarios(), runs) == {}
    for true in map(truth, shared.scenarios()):
        failures = {run["failure"] for run in runs if run["trace_id"] in true["trace_ids"]} - {""}
        if true["context_exhausted"]:
            assert failures == {"context_length"}, true["case"]
        elif true["error"] or (true["loop"] and true["case"] in SHOW_STEP_LIMIT_WITHOUT_ERROR):
            assert failures == {"step_limit"}, true["case"]
        else:
            assert not failures, (true["case"], true["scenario"])
        if true["scenario"] == "interrupt":
            sessions = {run["session_id"] for run in runs if run["trace_id"] in true["trace_ids"]}
            assert sessions == {f"sess-{true['case']}-interrupt"}
