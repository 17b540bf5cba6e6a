import pytest

from fleetlens_analytics.cohorts.score_units import ScoreUnit
from fleetlens_analytics.cohorts.wording import headline, summary
from fleetlens_core.model.finding import Finding
from fleetlens_core.model.kinds import Kind

TOXICITY, STARS = ScoreUnit(higher_is_better=False), ScoreUnit(min=1, max=5)


def regression(metric, expected, observed, cohort=None):
    """Without a cohort, it is about the new release v42."""
    evidence = {"expected": expected, "observed": observed, "effect": abs(expected - observed)}
    return Finding(
        id="1",
        kind=Kind.COHORT_REGRESSION,
        summary="",
        detected_at=0,
        metric=metric,
        cohort=cohort or {"agent": "support", "prompt_version": "v42"},
        session_share=0.4,
        evidence=evidence
        | {"compared_with": {} if cohort else {"prompt_version": ["v41"]}, "also_moved": []},
    )


@pytest.mark.parametrize(
    ("facts", "unit", "line"),
    [
        (("score:task_success", 0.86, 0.6), ScoreUnit(), "Prompt v42 cut task success from 86% to 60%"),
        (("score:toxicity", 0.95, 0.6), TOXICITY, "Prompt v42 raised the toxicity score from 0.05 to 0.4"),
        (("score:stars", 0.8, 0.5), STARS, "Prompt v42 cut the stars score from 4.2 to 3"),
        (("symptom:refusal", 0.004, 0.3), None, "Prompt v42 raised refusals from 0.4% to 30% of runs"),
        (
            ("cost_usd", 0.02, 0.05, {"tenant": "acme"}),
            None,
            "Cost per run rose from $0.02 to $0.05 for tenant acme",
        ),
        (("latency_seconds", 4, 120, {"agent": "support"}), None, "Latency rose from 4 s to 120 s"),
    ],
)
def test_a_headline_has_plain_names_and_the_metrics_own_units(facts, unit, line):
    assert headline(regression(*facts), unit, {"agent": "support"}) == line


def test_a_summary_gives_an_inverted_score_as_it_was_sent():
    assert summary(regression("score:toxicity", 0.95, 0.6), TOXICITY).startswith(
        "The toxicity score rose to 0.4 for agent support and prompt v42."
        " That is 0.35 above the 0.05 expected from runs with prompt v41."
    )
