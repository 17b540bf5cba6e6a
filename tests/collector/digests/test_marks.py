import pytest

from fleetlens_collector.digests import Digester
from fleetlens_core.settings import Settings

DIGESTER = Digester(Settings())

RESULTS = {
    "pending": [
        {"state": "IN_PROGRESS", "error": None},
        {"done": False},
        {"status": "running", "failed": 0},
        "Job 7 is still running, try again in 5 seconds",
        "PENDING",
        "Your export is not ready",
        "No reply yet",
        {"status_code": 202, "body": "Accepted"},
        "web 0/1 ContainerCreating",
        "Backup 7 is being created",
    ],
    "outage": ["HTTP 503", "Error: 429 Too Many Requests", {"error": {"code": 502}}, "Rate limit exceeded"],
    "error": [
        "Error: no such column",
        "KeyError: 'name'",
        "<returncode>2</returncode>",
        {"success": False},
        {"id": 4, "error": "locked"},
        "Permission denied",
    ],
    "failed": [
        "== 2 failed, 8 passed in 1.2s ==",
        "FAILED (failures=1)",
        {"passed": 3, "failed": 1},
        "BUILD FAILED",
    ],
    "rejected": ["Answer is INCORRECT", {"approved": False}, {"verdict": "revise"}, "Wrong answer"],
    "approved": ["Answer is CORRECT", {"approved": True}, {"needs_revision": False, "verdict": "pass"}],
    "ok": ["ok", {"saved": True, "error": None}],
    "ended": [{"state": "SUCCEEDED"}, "Job 7 not found", "status unknown, try again"],
    None: [
        "Order 429 has shipped",
        "12 passed, 0 failed",
        "passed: 12 failed: 0",
    ],
}


@pytest.mark.parametrize(("mark", "result"), [(m, r) for m, results in RESULTS.items() for r in results])
def test_a_result_is_marked_with_what_it_says(mark, result):
    assert DIGESTER.result(result).marks == ((mark,) if mark else ())


@pytest.mark.parametrize(
    ("reply", "score"),
    [
        ("Score: 6/10. Flat.", 6),
        ('{"quality_score": 0.62}', 0.62),
        ("**Rating:** 3", 3),
        ("score 1, score 2", None),
    ],
)
def test_a_single_score_is_read(reply, score):
    assert DIGESTER.text(reply).score == score


@pytest.mark.parametrize(
    ("tool", "command", "marks"),
    [
        ("bash", "cd app && python -m pytest -x", ("checks",)),
        ("runTests", "", ("checks",)),
        ("bash", "grep pytest setup.cfg", ()),
        ("get_test_results", "", ()),
        ("check_inventory", "", ()),
        ("bash", "sed -i s/a/b/ x.py", ("edits",)),
        ("write_test", "", ("edits",)),
        ("bash", "sleep 30; cat build.log", ("waits",)),
    ],
)
def test_a_call_is_marked_with_what_it_does(tool, command, marks):
    assert DIGESTER.arguments({"command": command}, tool).marks == marks
