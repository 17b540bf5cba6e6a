"""`tests/system/test_new_detector.py` adds a detector, and tests missing and duplicate declarations."""

from fleetlens_analytics.detectors.detector import Assessment, Detector
from fleetlens_analytics.detectors.registry import DETECTORS, assess_run, kinds_blinded_by
from fleetlens_analytics.runs.gaps import Gap
from fleetlens_core.model.kinds import FINDING_KINDS, Kind
from fleetlens_core.model.learned import Learned
from fleetlens_core.settings import Settings
from testkit.traces import Trace
from tests.support.steps import view_of


def test_each_kind_of_finding_has_its_detector():
    assert list(FINDING_KINDS) == [each.kind for each in DETECTORS]


def test_a_gap_blinds_the_detectors_that_need_the_missing_input():
    assert kinds_blinded_by(Gap.NO_TOKEN_COUNTS) == (Kind.CONTEXT_RISK, Kind.PREFIX_BREAK)
    assert kinds_blinded_by(Gap.UNKNOWN_PRICE) == ()


def test_an_assessment_that_two_detectors_share_runs_once():
    def count_calls(view, settings, learned):
        return Assessment(measures={"assessed": view.run.measures.get("assessed", 0) + 1})

    view = view_of(Trace().llm())
    detectors = [Detector(kind=kind, title="", assess=count_calls) for kind in FINDING_KINDS[:2]]
    assess_run(view, Settings(), Learned(), detectors)
    assert view.run.measures["assessed"] == 1
