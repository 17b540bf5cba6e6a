import re

from hypothesis import given, settings
from hypothesis import strategies as st

from fleetlens_api.pages import formats
from fleetlens_api.pages.charts import Line, Point, over_time
from fleetlens_core.clock import MINUTE
from testkit.traces import START


@settings(derandomize=True, max_examples=100, deadline=None, database=None)
@given(
    st.dictionaries(st.integers(0, 200_000), st.just(0) | st.floats(1e-9, 1e15), min_size=1, max_size=8),
    st.sampled_from(["loop_rate", "cost_usd", "tokens"]),
)
def test_every_point_lies_inside_the_plot(values, metric):
    points = [Point(START + minute * MINUTE, value) for minute, value in sorted(values.items())]
    chart = over_time([Line("a", "s0", points)], metric)
    places = [float(each) for each in re.findall(r"-?[\d.]+", chart.strokes[0].path)]
    assert len(places) == 2 * len(points)
    assert all(0 <= place <= 100 for place in places)
    assert 2 <= len(chart.y_ticks) <= 7
    assert 1 <= len(chart.x_ticks) <= 9


def test_a_gap_breaks_the_line_and_a_lone_point_still_shows():
    points = [Point(START + n * MINUTE, value) for n, value in enumerate([0, 4, None, None, 2])]
    [stroke] = over_time([Line("a", "s0", points)], "tokens").strokes
    assert (stroke.path, stroke.dots) == ("M0.0,100.0 25.0,0.0M100.0,50.0", "M100.0,50.0h0")


def test_small_values_never_read_as_zero_and_units_roll_over():
    assert [formats.percent(each) for each in (0, 0.0001, 0.25, None)] == [
        "0%",
        "<0.1%",
        "25%",
        formats.UNKNOWN,
    ]
    assert [formats.usd(each) for each in (0, 1e-6, 0.0123, 1200)] == [
        "$0.00",
        "<$0.0001",
        "$0.0123",
        "$1,200.00",
    ]
    assert [formats.duration(each) for each in (0.9999, 59.99, 3599.9, 90_000)] == [
        "1 s",
        "1 min",
        "1 h",
        "1 d 1 h",
    ]
    assert [formats.compact(each) for each in (999.9, 999_900, 128_000)] == ["1k", "1M", "128k"]


def test_an_adjusted_rate_stays_on_its_scale():
    assert [formats.metric_value(each, "loop_rate") for each in (-1e-9, -0.0, 1.002)] == ["0%", "0%", "100%"]
