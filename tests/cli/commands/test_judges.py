"""The commands, in processes of their own, with a stand-in judge."""

import json

import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from fleetlens_core.clock import DAY, MINUTE
from testkit.judge import StandInJudge
from testkit.server import Server, eventually, fleetlens
from testkit.traces import START
from tests.support.judges import answered

pytestmark = pytest.mark.system


@pytest.fixture
def judge():
    with StandInJudge() as server:
        yield server


@pytest.fixture
def traces(tmp_path):
    """Both versions run the same tasks, a day apart. Only a judge can see that v2 is wrong."""
    request = ExportTraceServiceRequest()
    for day, (version, text, tasks) in enumerate([("v1", "Four.", 400), ("v2", "WRONG", 100)]):
        for task in range(tasks):
            at = START + day * DAY + task * MINUTE
            request.MergeFrom(answered(text, version=version, task=f"t{task % 100}", at=at).request())
    (tmp_path / "traces.pb").write_bytes(request.SerializeToString())
    return tmp_path / "traces.pb"


def config(tmp_path, judge, **changes):
    (tmp_path / "judge.yaml").write_text(json.dumps({"judges": [judge.settings(**changes)]}))
    return "--config", tmp_path / "judge.yaml"


def test_analyze_finds_what_only_the_judge_sees_within_one_hours_calls(tmp_path, traces, judge):
    done = fleetlens("analyze", traces, "--json", *config(tmp_path, judge, runs_per_hour=300, concurrency=32))
    report = json.loads(done.stdout)
    assert len(judge.requests) == report["judges"][0]["scored"] == 300
    assert sum(bool(run["scores"]) for run in report["runs"]) == 300
    found = [(each["metric"], each["cohort"]) for each in report["findings"]]
    assert found == [("score:resolved", {"prompt_version": "v2"})]


def test_compare_judges_the_same_tasks_on_both_sides(tmp_path, traces, judge):
    sides = "--baseline", "prompt_version=v1", "--candidate", "prompt_version=v2"
    done = fleetlens("compare", traces, *sides, "--json", *config(tmp_path, judge, runs_per_hour=40))
    result = json.loads(done.stdout)
    [overall] = [each["overall"] for each in result["metrics"] if each["metric"] == "score:resolved"]
    assert (done.returncode, len(judge.requests)) == (1, 40)
    assert overall["baseline_runs"] == 20
    assert overall["candidate_runs"] >= 5
    assert "scored 40 of 500 runs" in str(result["warnings"])


def test_analyze_gives_up_on_a_judge_that_always_fails(tmp_path, traces, judge):
    judge.reply = lambda _: (401, {}, b"")
    done = fleetlens("analyze", traces, *config(tmp_path, judge))
    assert done.returncode == 0, done.stderr
    assert "scored 0 of 500 runs" in done.stdout
    assert "Last error: HTTP 401 Unauthorized" in " ".join(done.stdout.split())
    assert len(judge.requests) < 30


def test_a_server_judges_runs_and_keeps_its_cap_after_a_crash(tmp_path, judge):
    settings = {"sampling": {"settle": "1s"}, "judges": [judge.settings(api_key={"env": "KEY"})]}
    with Server(tmp_path, settings, env={"KEY": "judge-key"}) as server:
        server.send(trace := answered("WRONG"))
        [score] = eventually(lambda: server.run(trace)["scores"])
        assert score["reason"] == "It is wrong."
        server.kill()
        server.start()
        assert server.api.get("/api/v1/judges").json()["items"][0]["calls_in_last_hour"] == 1
        assert "judge-key" not in server.log
