"""Text leaves templates and diffs when its traces are erased, or when content is no longer stored."""

import pytest

from fleetlens_analytics.erasure.job import request_erasure
from fleetlens_core.clock import HOUR, SECOND
from fleetlens_core.model.erasure import Target
from fleetlens_core.model.kinds import Kind
from tests.analytics.variants.test_job import NEW, OLD, RNG, bad_edit, make, roll_out, send, variants

pytestmark = pytest.mark.jobs("tracker", "variants", "cohorts", "erasure")

MEMORY = "\nMemory: she lives at 12 Elm Street."


@pytest.fixture(autouse=True)
def _seed():
    RNG.seed(0)


def stored(fleet):
    """Return every row that could hold a template's text, including replaced versions."""
    return str([fleet.store.rows(f"SELECT * FROM {table}") for table in ("prompt_variants", "findings")])


def erase(fleet, target, value):
    request_erasure(fleet.store, target, value)
    fleet.advance(90, every=30)


def store_content(fleet, *, on):
    redaction = fleet.settings.redaction.model_copy(update={"store_content": on})
    fleet.settings = fleet.settings.model_copy(update={"redaction": redaction})
    fleet.restart()


def test_a_line_in_a_few_sessions_of_one_person_is_no_variant(fleet):
    send(fleet, OLD, 120)
    assert variants(fleet, send(fleet, OLD.format(name="Jane Doe") + MEMORY, 6)) == {None}
    assert "Elm" not in stored(fleet)


@pytest.mark.system
@pytest.mark.parametrize("hours_later", [0, 9])
def test_text_stays_until_the_last_trace_that_has_it_is_erased(fleet, hours_later):
    [old] = variants(fleet, send(fleet, OLD, 120))
    first = send(fleet, OLD + MEMORY, 3, root={"session.id": "first"})
    for number in range(3):
        send(fleet, OLD + MEMORY, 1, root={"session.id": f"later {number}"})
    [own] = variants(fleet, first) - {None}
    if hours_later:
        fleet.advance(hours_later * 3600)
        fleet.restart()
    for number in range(3):
        request_erasure(fleet.store, Target.SESSION, f"later {number}")
    fleet.advance(90, every=30)
    assert own in stored(fleet)
    erase(fleet, Target.SESSION, "first")
    assert "Elm" not in stored(fleet)
    assert variants(fleet, send(fleet, OLD, 1)) == {old}


def test_erasing_the_traces_that_a_variant_was_learned_from_keeps_its_id_for_others(fleet):
    [old] = variants(fleet, send(fleet, OLD, 30, root={"tenant.id": "acme"}))
    send(fleet, OLD, 1)
    send(fleet, OLD, 1, root={"tenant.id": "acme"})
    erase(fleet, Target.TENANT, "acme")
    assert variants(fleet, send(fleet, OLD, 1)) == {old}


@pytest.mark.system
def test_erasure_removes_the_text_from_a_finding(fleet):
    roll_out(fleet, lambda at, is_new: bad_edit(at, is_new, {"tenant.id": RNG.choice(["acme", "globex"])}))
    [finding] = fleet.findings(Kind.COHORT_REGRESSION)
    assert "$500" in str(finding.evidence)
    erase(fleet, Target.TENANT, "acme")
    assert "$500" in str(fleet.findings(Kind.COHORT_REGRESSION))
    erase(fleet, Target.TENANT, "globex")
    assert "$500" not in stored(fleet)
    assert [each.id for each in fleet.findings(Kind.COHORT_REGRESSION)] == [finding.id]


def test_switching_content_off_removes_the_text_from_templates_and_findings(fleet):
    [finding] = roll_out(fleet, bad_edit)
    assert "Refund" in str(finding.evidence)
    store_content(fleet, on=False)
    assert len(variants(fleet, send(fleet, NEW, 12)) - {None}) == 1
    assert "Refund" not in stored(fleet)
    assert [each.id for each in fleet.findings(Kind.COHORT_REGRESSION)] == [finding.id]


@pytest.mark.system
def test_switching_content_off_and_on_makes_no_finding(fleet):
    for on in (True, False, True):
        store_content(fleet, on=on)
        start = fleet.clock.now()
        fleet.clock.move_to(start + 3 * HOUR)
        traces = [make(start + n * 30 * SECOND, OLD, score=RNG.random() < 0.8) for n in range(350)]
        fleet.send(*traces)
        fleet.advance(200, every=40)
        assert len(variants(fleet, traces) - {None}) == 1
    assert fleet.findings(Kind.COHORT_REGRESSION) == fleet.findings(Kind.SUSPICIOUS_IMPROVEMENT) == []
