import json
import re

import pytest

from testkit.server import fleetlens
from tests.support import shared


@pytest.mark.system
@shared.needs_data
def test_an_untagged_prompt_is_named_with_its_edit_and_began_before_it_was_detected():
    done = fleetlens("analyze", shared.DATA / "fleets" / "untagged_scored.jsonl.gz", "--json")
    assert done.returncode == 0, done.stderr
    findings = [each for each in json.loads(done.stdout)["findings"] if each["kind"] == "cohort_regression"]
    assert {"symptom_rate", "score:resolved"} <= {each["metric"] for each in findings}
    for finding in findings:
        assert list(finding["cohort"]) == ["prompt_variant"]
        assert "Avoid unnecessary tool calls." in str(finding["evidence"])
        assert finding["onset"] <= finding["detected_at"]


@pytest.mark.system
@shared.needs_data
def test_one_prompt_edit_is_reported_as_one_cause():
    done = fleetlens("analyze", shared.DATA / "fleets" / "untagged_scored.jsonl.gz")
    report = " ".join(done.stdout.split())
    assert re.search(
        r"cohort_regression: 1 support \(prod\): Prompt edit \w+ cut the resolved score from", report
    )
    assert re.search("With the same cause: .* raised refusals from .* behaves differently", report)
    assert "drift:" not in report
