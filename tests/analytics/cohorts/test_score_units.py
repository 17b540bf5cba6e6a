import pytest

from fleetlens_analytics.cohorts.score_units import score_unit
from fleetlens_core.settings import Settings

SETTINGS = Settings(
    scores={
        "toxicity": {"higher_is_better": False},
        "stars": {"min": 1, "max": 5},
        "wait": {"max": 5000, "higher_is_better": False},
        "judged": {"max": 10},
    },
    judges=[{"name": "judged", "question": "Good?", "url": "http://localhost/v1", "model": "m"}],
)


@pytest.mark.parametrize(
    ("name", "quality", "level", "loss"),
    [
        ("toxicity", 0.95, "0.05", "+0.1"),
        ("toxicity", 1.002, "0", "+0.1"),
        ("stars", 0.8, "4.2", "-0.4"),
        ("wait", 0.6, "2,000", "+500"),
        ("success", 0.86, "86%", "-10.0 pts"),
        ("judged", 0.5, "50%", "-10.0 pts"),
    ],
)
def test_a_quality_is_shown_on_the_scale_that_the_score_was_sent_on(name, quality, level, loss):
    unit = score_unit(f"score:{name}", SETTINGS)
    assert (unit.text(quality), unit.change_text(-0.1)) == (level, loss)


def test_only_a_score_has_a_scale():
    assert score_unit("failure_rate", SETTINGS) is None
