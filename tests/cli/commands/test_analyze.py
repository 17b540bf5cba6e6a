import gzip
import json
import re

import pytest

from fleetlens.commands import analyze_report
from fleetlens_core.clock import DAY, SECOND, rfc3339
from testkit.server import fleetlens
from testkit.traces import START, Trace


def looping(tool="lookup", **options):
    trace = Trace(**options)
    for _ in range(12):
        trace.llm().tool(tool, {"id": 7}, "no such order")
    return trace


def test_json_output_holds_runs_years_apart_from_files_and_standard_input(tmp_path, closed_port):
    old, crashed, recent = Trace(at=START - 1000 * DAY).llm(10).root(), looping(), Trace().llm(30).root()
    (tmp_path / "old.pb.gz").write_bytes(gzip.compress(old.request().SerializeToString()))
    (tmp_path / "crashed.pb").write_bytes(crashed.request().SerializeToString())
    implausible = Trace(at=DAY).llm(20, seconds=5).root()
    (tmp_path / "1970.pb").write_bytes(implausible.request().SerializeToString())
    (tmp_path / "notes.txt").write_text("not traces")

    unreachable = {"FLEETLENS_CLICKHOUSE__URL": f"http://127.0.0.1:{closed_port}"}
    done = fleetlens(
        "analyze", tmp_path, "-", "--json", stdin=recent.request().SerializeToString(), env=unreachable
    )

    assert done.returncode == 0, done.stderr
    assert "notes.txt" in done.stderr
    output = json.loads(done.stdout)
    assert list(output) == ["runs", "findings", "judges"]
    assert {run["trace_id"]: (run["state"], run["input_tokens"]) for run in output["runs"]} == {
        old.id: ("complete", 10),
        crashed.id: ("incomplete", 12000),
        recent.id: ("complete", 30),
        implausible.id: ("complete", 20),
    }
    # Files have no arrival times, so an implausible time is replaced, not shifted as for a wrong clock.
    durations = {run["trace_id"]: run["duration_seconds"] for run in output["runs"]}
    assert (durations[recent.id], durations[implausible.id]) == (1, 0)
    assert all(run["kept"] is not None for run in output["runs"])
    [finding] = output["findings"]
    assert (finding["kind"], finding["trace_id"]) == ("loop", crashed.id)
    assert finding["detected_at"][:19] in {
        rfc3339(span.end_time_unix_nano)[:19] for span in crashed.spans[:12]
    }


def test_a_small_file_is_checked_against_baselines_learned_from_the_same_file(tmp_path):
    for number in range(60):
        trace = Trace(at=START + number * SECOND, resource={"k8s.node.name": f"n{number % 4}"})
        if number == 0:
            trace.llm(text="Task completed.").root()
        elif number % 4 == 3:
            trace.root(scores={"reward": 0})
        else:
            trace.llm().tool("search").root(scores={"reward": 1})
        (tmp_path / f"{number}.pb").write_bytes(trace.request().SerializeToString())

    report = fleetlens("analyze", tmp_path).stdout
    assert re.findall(r"^(\w+): (\d+)$", report, re.MULTILINE) == [
        ("environment_fault", "1"),
        ("false_completion", "1"),
    ]
    assert "n3" in report


@pytest.mark.jobs("tracker")
def test_the_report_shows_findings_and_blind_spots_with_names_as_plain_text(fleet, capsys):
    fleet.send(looping("\x1b[2Jwipe", agent="[red]a[/red]").root())
    fleet.finish()
    analyze_report.print_text(fleet.store, fleet.settings)
    report = capsys.readouterr().out

    assert "25 spans in 1 run" in report
    assert "[red]a[/red]" in report
    assert "loop: 1" in report
    assert "What is missing from the traces" in report
    assert "\x1b" not in report


def test_a_broken_file_is_named_with_its_line_and_nothing_else_is_printed(run_command, tmp_path):
    (tmp_path / "traces.jsonl").write_text('{"resourceSpans": []}\n{"resourceSpans": [oops\n')
    done = run_command("analyze", tmp_path / "traces.jsonl", "--json")

    assert (done.returncode, done.stdout) == (2, "")
    assert "traces.jsonl" in done.stderr
    assert "line 2" in done.stderr
