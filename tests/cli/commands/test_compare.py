import json
from contextlib import nullcontext

import httpx
import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from testkit.server import Server, eventually, fleetlens
from testkit.traces import Trace
from tests.support import shared

SIDES = ["--baseline", "prompt_version=v1", "--candidate"]


@pytest.fixture(scope="module")
def traces(tmp_path_factory):
    """Versions v1 and v2 solve 50 of 60 tasks, and v3 solves 25. Version v4 has only three runs."""
    request = ExportTraceServiceRequest()
    for version, tasks, solved in ("v1", 60, 50), ("v2", 60, 50), ("v3", 60, 25), ("v4", 3, 3):
        for task in range(tasks):
            attributes = {
                "gen_ai.prompt.version": version,
                "task.id": f"t{task}",
                "task.category": "[bold]sums",
            }
            request.MergeFrom(
                Trace().llm().root(attributes, scores={"solved": float(task < solved)}).request()
            )
    path = tmp_path_factory.mktemp("compare") / "traces.pb"
    path.write_bytes(request.SerializeToString())
    return path


@pytest.mark.jobs("tracker")
def test_a_regression_is_reported_by_category(run_command, traces, fleet, monkeypatch):
    fleet.send(ExportTraceServiceRequest.FromString(traces.read_bytes()))
    fleet.finish()
    monkeypatch.setattr("fleetlens.replay.from_files.replay_files", lambda *_: nullcontext(fleet.store))
    done = run_command("compare", traces, *SIDES, "prompt_version=v3")
    assert done.returncode == 1
    assert "paired on 60 tasks" in done.stdout
    assert "REGRESSION. The candidate is worse: score:solved overall and on [bold]sums." in done.stdout


def test_a_misspelt_symptom_is_bad_usage(run_command, traces):
    done = run_command("compare", traces, *SIDES, "prompt_version=v2", "--metric", "symptom:refusals")
    assert (done.returncode, "refusal, gave_up" in " ".join(done.stderr.split())) == (2, True)


def test_bad_usage_is_not_mistaken_for_a_regression(run_command, traces):
    done = run_command("compare", traces, *SIDES, "v2")
    assert (done.returncode, "is not DIMENSION=VALUE" in done.stderr) == (2, True)


@pytest.mark.system
@shared.needs_data
def test_an_unscored_release_that_refuses_everything_fails_the_gate():
    done = fleetlens(
        "compare", shared.DATA / "fleets" / "gate_refusals.jsonl.gz", *SIDES, "prompt_version=v2"
    )
    assert (done.returncode, "(symptom:refusal)" in done.stdout) == (1, True)
    assert " better" not in done.stdout


@pytest.mark.system
def test_files_are_compared_without_a_server(traces):
    done = fleetlens("compare", traces, *SIDES, "prompt_version=v3", "--json")
    assert (done.returncode, json.loads(done.stdout)["verdict"]) == (1, "regression")


@pytest.mark.system
def test_a_running_server_is_asked_and_the_exit_code_is_the_verdict(traces, tmp_path):
    with Server(tmp_path, {"sampling": {"settle": "1s"}}) as server:
        headers = {"Content-Type": "application/x-protobuf"}
        httpx.post(
            f"{server.http_url}/v1/traces", content=traces.read_bytes(), headers=headers
        ).raise_for_status()
        everything = "/api/v1/cohorts?since=2020-01-01T00:00:00Z"
        eventually(lambda: [item["runs"] for item in server.api.get(everything).json()["items"]] == [183])
        for version, code, verdict in ("v2", 0, "pass"), ("v3", 1, "regression"), ("v4", 3, "inconclusive"):
            done = fleetlens("compare", "--url", server.url, *SIDES, f"prompt_version={version}", "--json")
            assert (done.returncode, json.loads(done.stdout)["verdict"]) == (code, verdict)
    done = fleetlens("compare", "--url", server.url, *SIDES, "prompt_version=v2")
    assert (done.returncode, "Cannot reach a server" in done.stderr) == (2, True)
