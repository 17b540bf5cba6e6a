import pytest

from fleetlens_core.model.note import REBUILD, Note
from fleetlens_core.model.prompt import COMMON_PROMPTS, prompts_key
from fleetlens_core.queries.learned import learn
from fleetlens_core.queries.notes import publish_notes
from tests.analytics.variants.test_job import make, send, variants

pytestmark = pytest.mark.jobs("tracker", "variants")

PROMPT = "You are the support agent of a shop. Refund up to $50 without asking for a receipt."


@pytest.fixture
def usual(fleet):
    """The variant of a prompt that has become common."""
    [variant] = variants(fleet, send(fleet, PROMPT, 40))
    assert variant
    return variant


def tell_tracker(fleet, common):
    learn(fleet.store, COMMON_PROMPTS, {"support": common})
    fleet.advance(31)


def test_a_run_with_a_common_prompt_has_its_variant_at_once_and_is_not_revised_for_it(fleet, usual):
    fleet.send(trace := make(fleet.clock.now(), PROMPT))
    first = fleet.run(trace)
    assert first.dimensions["prompt_variant"] == usual
    fleet.advance(10, every=2)
    assert fleet.run(trace).batch_id == first.batch_id


def test_a_wrong_presumption_is_corrected(fleet, usual):
    tell_tracker(fleet, {prompts_key(fleet.runs()[0].details["prompts"]["ids"]): ("outdated", 1)})
    fleet.send(trace := make(fleet.clock.now(), PROMPT))
    assert variants(fleet, [trace]) == {"outdated"}
    fleet.advance(4, every=2)
    assert variants(fleet, [trace]) == {usual}


@pytest.mark.parametrize("has_closed", [False, True])
def test_a_run_keeps_its_variant_when_its_prompt_is_no_longer_presumed(open_fleet, has_closed):
    fleet = open_fleet(sampling={"settle": "10s" if has_closed else "2m"})
    [usual] = variants(fleet, send(fleet, PROMPT, 40))
    [trace] = send(fleet, PROMPT, 1)
    assert fleet.run(trace).details["prompts"]["presumed"]
    tell_tracker(fleet, {})
    publish_notes(fleet.store, [Note(trace_id=trace.id, kind=REBUILD)])
    fleet.advance(6, every=2)
    assert "presumed" not in fleet.run(trace).details["prompts"]
    assert variants(fleet, [trace]) == {usual}
