import pytest
from pydantic import ValidationError

from fleetlens_analytics.cohorts.metrics import configured_metrics, metric_named
from fleetlens_core.errors import FleetlensError
from fleetlens_core.settings import Settings


@pytest.mark.parametrize(
    ("symptoms", "message"),
    [
        ({"disabled": ["refusals"]}, "'refusal', 'gave_up'"),
        ({"custom": {"refusal": {"tool": "x"}}}, "refusal is a built-in name"),
        ({"custom": {"mine": {}}}, "exactly one of pattern and tool"),
        ({"custom": {"mine": {"pattern": "x", "tool": "y"}}}, "exactly one of pattern and tool"),
        ({"custom": {"mine": {"pattern": "("}}}, "not a usable regular expression"),
        ({"custom": {"mine": {"pattern": "a(?=b)"}}}, "look-around"),
        ({"custom": {"mine": {"pattern": "x|"}}}, "matches empty text"),
        ({"custom": {"it's": {"tool": "x"}}}, "should match pattern"),
    ],
)
def test_a_bad_symptom_setting_says_what_is_wrong(symptoms, message):
    with pytest.raises(ValidationError, match=message):
        Settings.model_validate({"symptoms": symptoms})


def test_the_metrics_follow_the_settings():
    symptoms = {"disabled": ["handover"], "custom": {"ticket": {"tool": "open_ticket"}}}
    metrics = configured_metrics(Settings.model_validate({"symptoms": symptoms}))
    assert {"symptom_rate", "symptom:refusal", "symptom:ticket"} <= metrics.keys()
    assert "symptom:handover" not in metrics


def test_a_symptoms_name_cannot_carry_sql():
    with pytest.raises(FleetlensError, match="not a metric"):
        metric_named("symptom:x'], 1) --")
