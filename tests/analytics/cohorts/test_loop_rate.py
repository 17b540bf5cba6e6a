import pytest

from fleetlens_analytics.baselines import budgets
from fleetlens_analytics.cohorts.metrics import METRICS
from fleetlens_core.clock import HOUR
from fleetlens_core.model.kinds import Kind
from fleetlens_core.model.loop import LOOPED
from testkit.traces import START
from tests.support.grafana import Viewer
from tests.support.rows import finding_row
from tests.support.summaries import summary, write


@pytest.mark.parametrize(
    ("kinds", "measures", "looped"),
    [(["loop"], {LOOPED: 1}, 1), (["loop"], {LOOPED: 0}, 0), (["loop"], {}, 1), (["ceiling_passed"], {}, 0)],
    ids=["a loop", "only suspected or large", "a loop from an earlier release", "over a ceiling"],
)
def test_the_metric_the_budget_and_the_dashboards_count_the_same_loops(store, kinds, measures, looped):
    run = summary(START, finding_kinds=kinds, measures=measures)
    write(store, [run, summary(START)])
    store.insert("findings", [finding_row(1, kind=Kind(kinds[0]), trace_id=run.trace_id)])
    viewer = Viewer(store, START - HOUR, START + HOUR)
    assert store.scalar(f"SELECT avg({METRICS['loop_rate'].sql}) FROM runs") == looped / 2
    assert budgets.chance(budgets.latest_runs(store, "support", None), "loop").share == looped / 2
    assert viewer.stat("loops", "Loop rate") == looped / 2
    assert viewer.stat("loops", "Loops") == looped
