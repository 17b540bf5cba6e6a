"""Judges in a larger installation: the chart's settings, and the SQL on two shards."""

from contextlib import closing

import pytest
import yaml

from fleetlens_core.clock import SimulatedClock
from fleetlens_core.queries.summaries import cohort_runs
from fleetlens_core.settings import Settings
from fleetlens_core.store import Store
from fleetlens_core.store.migrations import migrate
from testkit.api import api_client
from testkit.clickhouse import front
from testkit.judge import StandInJudge
from testkit.traces import START
from tests.support.fleet import Fleet
from tests.support.judges import add_judges, answered, close_and_judge
from tests.support.kubernetes import Tools

pytestmark = [pytest.mark.system, pytest.mark.timeout(900)]


def test_the_chart_gives_the_leader_the_key_and_lets_it_call_out(tmp_path):
    judge = {"name": "resolved", "question": "Right?", "url": "http://llm:8080/v1", "model": "small"}
    key = {"name": "JUDGE_KEY", "valueFrom": {"secretKeyRef": {"name": "judge", "key": "key"}}}
    values = {"settings": {"judges": [judge | {"api_key": {"env": "JUDGE_KEY"}, "runs_per_hour": 1_000_000}]}}
    objects = Tools(tmp_path).render(values | {"extraEnv": [key], "networkPolicy": {"enabled": True}})

    [leader] = objects["StatefulSet", "fleetlens-analytics"]["spec"]["template"]["spec"]["containers"]
    assert key in leader["env"]
    assert objects["NetworkPolicy", "fleetlens-analytics"]["spec"]["policyTypes"] == ["Ingress"]
    [settings] = [
        each["data"]
        for (kind, _), each in objects.items()
        if kind == "ConfigMap" and "JUDGE_KEY" in str(each)
    ]
    [text] = settings.values()
    assert Settings.model_validate(yaml.safe_load(text)).judges[0].api_key.env == "JUDGE_KEY"


@pytest.mark.parametrize("oldest", [False, True], ids=["current", "25.8"])
def test_the_judges_statements_run_on_two_shards(tmp_path, oldest):
    with front(tmp_path, "--cluster", "main", "--shards", "2", oldest=oldest) as url, StandInJudge() as judge:
        values = {"clickhouse": {"url": url, "cluster": "main"}, "judges": [judge.settings()]}
        settings = Settings.model_validate(values)
        with closing(Store(settings, SimulatedClock(START))) as store:
            migrate(store, settings)
            fleet = add_judges(Fleet(settings, store, ["tracker", "cohorts"]))
            close_and_judge(fleet, *(answered(version=f"v{n % 2}") for n in range(8)))

            assert len(judge.requests) == 8
            restored = cohort_runs.closed_before(store, store.now(), 5, {"calls": "llm_calls"})
            assert restored["score_chances"].explode().max() == 1
            api = api_client(fleet)
            sides = "baseline=prompt_version=v0&candidate=prompt_version=v1"
            for path in ("/", "/judges", "/api/v1/cohorts?metric=score:resolved", f"/api/v1/compare?{sides}"):
                assert api.get(path).status_code == 200, path
