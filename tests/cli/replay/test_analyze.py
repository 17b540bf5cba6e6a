import gzip
import io
import json

import pytest

from fleetlens.replay.timeline import Timeline
from fleetlens_collector.record import Signal
from fleetlens_core.clock import DAY, HOUR, MINUTE, SECOND, rfc3339
from testkit.server import fleetlens
from testkit.traces import START, Trace


def looping(tool="lookup", **options):
    trace = Trace(**options)
    for _ in range(8):
        trace.llm().tool(tool, {"id": 7}, "no such order")
    return trace


def test_json_output_holds_runs_years_apart_from_files_and_standard_input(tmp_path):
    old, crashed, recent = Trace(at=START - 1000 * DAY).llm(10).root(), looping(), Trace().llm(30).root()
    (tmp_path / "old.pb.gz").write_bytes(gzip.compress(old.request().SerializeToString()))
    (tmp_path / "crashed.pb").write_bytes(crashed.request().SerializeToString())
    (tmp_path / "notes.txt").write_text("not traces")

    unreachable = {"FLEETLENS_CLICKHOUSE__URL": "http://127.0.0.1:1"}
    done = fleetlens(
        "analyze", tmp_path, "-", "--json", stdin=recent.request().SerializeToString(), env=unreachable
    )

    assert done.returncode == 0, done.stderr
    assert "notes.txt" in done.stderr
    output = json.loads(done.stdout)
    assert list(output) == ["runs", "findings"]
    assert {run["trace_id"]: (run["state"], run["input_tokens"]) for run in output["runs"]} == {
        old.id: ("complete", 10),
        crashed.id: ("incomplete", 8000),
        recent.id: ("complete", 30),
    }
    assert all(run["kept"] is not None for run in output["runs"])
    [finding] = output["findings"]
    assert (finding["kind"], finding["trace_id"]) == ("loop", crashed.id)
    assert finding["detected_at"][:19] in {
        rfc3339(span.end_time_unix_nano)[:19] for span in crashed.spans[:12]
    }


def test_a_small_file_is_judged_by_the_habits_that_it_shows(tmp_path):
    for number in range(60):
        trace = Trace(at=START + number * SECOND, resource={"k8s.node.name": f"n{number % 4}"})
        if number == 0:
            trace.llm(text="Task completed.").root()
        elif number % 4 == 3:
            trace.root(scores={"reward": 0})
        else:
            trace.llm().tool("search").root(scores={"reward": 1})
        (tmp_path / f"{number}.pb").write_bytes(trace.request().SerializeToString())

    findings = json.loads(fleetlens("analyze", tmp_path, "--json").stdout)["findings"]
    assert sorted(finding["kind"] for finding in findings) == ["environment_fault", "false_completion"]
    assert {"node": "n3"} in [finding["cohort"] for finding in findings]


def test_the_report_shows_findings_and_blind_spots_with_names_as_plain_text():
    trace = looping("\x1b[2Jwipe", agent="[red]a[/red]").root()
    done = fleetlens("analyze", "-", stdin=trace.request().SerializeToString())

    assert "17 spans in 1 run" in done.stdout
    assert "[red]a[/red]" in done.stdout
    assert "loop: 1" in done.stdout
    assert "What is missing from the traces" in done.stdout
    assert "\x1b" not in done.stdout


def test_a_broken_file_is_named_with_its_line_and_nothing_else_is_printed(tmp_path):
    (tmp_path / "traces.jsonl").write_text('{"resourceSpans": []}\n{"resourceSpans": [oops\n')
    done = fleetlens("analyze", tmp_path / "traces.jsonl", "--json")

    assert (done.returncode, done.stdout) == (2, "")
    assert "traces.jsonl" in done.stderr
    assert "line 2" in done.stderr
    assert "Traceback" not in done.stderr


def released(*traces, now=START + DAY):
    timeline = Timeline(io.BytesIO(), now)
    for trace in traces:
        timeline.add(Signal.TRACES, trace.request().SerializeToString())
    return [(batch[0].received_at, sum(record.items for record in batch)) for batch in timeline.batches()]


@pytest.fixture
def each_minute(monkeypatch):
    monkeypatch.setattr("fleetlens.replay.timeline.MIN_BATCH_SPANS", 1)


def test_spans_are_released_in_the_minute_they_end_whatever_the_files_order(each_minute):
    late, early = Trace(at=START + HOUR).llm(), Trace().llm().llm(seconds=120).root()
    assert released(late, early) == [(START + MINUTE, 1), (START + 3 * MINUTE, 2), (START + 61 * MINUTE, 1)]


@pytest.mark.parametrize("at", [0, START + 30 * 365 * DAY, 2**64 - 2 * 10**9])
def test_an_implausible_timestamp_never_moves_the_clock(each_minute, at):
    assert released(Trace(at=at).llm(), Trace().llm(), Trace().llm()) == [(START + MINUTE, 3)]
