import pytest

from fleetlens_core.tracestate import (
    NEVER,
    chance_of,
    randomness,
    sent_threshold,
    threshold_for,
    with_threshold,
)


@pytest.mark.parametrize(
    ("chance", "th"),
    [(1, "0"), (0.25, "c"), (0.1, "e666"), (0.01, "fd70a"), (0.001, "ffbe77"), (0.99, "028f")],
)
def test_thresholds_are_written_as_in_the_specification(chance, th):
    state = with_threshold("", threshold_for(chance))
    assert state == f"ot=th:{th}"
    assert chance_of(sent_threshold(state)) == pytest.approx(chance, rel=2e-4)


def test_no_randomness_meets_the_threshold_of_a_zero_rate():
    assert randomness("f" * 32, "") < threshold_for(0) == NEVER


def test_explicit_randomness_wins_over_the_trace_id_unless_it_is_malformed():
    trace_id = "0" * 18 + "123456789abcde"
    assert randomness(trace_id, "a=b, ot=th:8;rv:6e6d1a75832a2f") == 0x6E6D1A75832A2F
    assert randomness(trace_id, "ot=rv:6e6d") == 0x123456789ABCDE


def test_other_keys_and_members_survive_a_new_or_erased_threshold():
    state = "vendor=x,ot=rv:6e6d1a75832a2f;th:8;z:1"
    assert with_threshold(state, threshold_for(0.25)) == "ot=th:c;rv:6e6d1a75832a2f;z:1,vendor=x"
    assert with_threshold(state, None) == "ot=rv:6e6d1a75832a2f;z:1,vendor=x"
    assert with_threshold("ot=th:8", None) == ""
