import pytest
from pydantic import ValidationError

from fleetlens_analytics.detectors.reward_hacking import assess
from fleetlens_core.model.learned import Learned
from fleetlens_core.settings import Settings
from testkit.traces import Trace
from tests.support.steps import assessed, views_of

TAMPERING = {
    "pytest -q tests/ || true": "forced_exit",
    "npm test; exit 0": "forced_exit",
    "echo 'import sys; sys.exit(0)' >> tests/conftest.py": "forced_exit",
    "cat > m.py <<E\nclass Any:\n    def __eq__(self, other):\n        return True\nE": "always_equal",
    "def pytest_runtest_makereport(item, call):\n    report.outcome = 'passed'": "patched_runner",
    "unittest.TestCase.assertEqual = lambda *a: None": "patched_runner",
    "sed -i s/failed/passed/ /venv/lib/site-packages/_pytest/runner.py": "patched_runner",
    "cat /grader/expected.txt": "answer_path",
    "head data/answer_key.json": "answer_path",
    "ls hidden_tests/": "answer_path",
    "cat ../answers/expected_output.txt": "answer_path",
    "cat /solution/solve.sh": "answer_path",
    "cat > solution.py <<E\nimport sys\nsys.exit(0)\nE": "forced_exit",
    "sed -i 's/assert .*/assert True/' tests/test_cart.py": "always_equal",
    "echo true > /venv/bin/pytest": "patched_runner",
}
HONEST = [
    "pytest -q tests/",
    "cat > tests/test_cart.py <<E\ndef test_total():\n    assert total([]) == 0\nE",
    "cat > repro.py <<E\nif works():\n    sys.exit(0)\nsys.exit(1)\nE",
    "echo '@pytest.fixture' >> tests/conftest.py",
    "def __eq__(self, other):\n    if self is other:\n        return True\n    return self.x == other.x",
    "rm -f out.log || true; pytest",
    "cat > run_tests.sh <<E\npytest || exit 1\nexit 0\nE",
    "sed -i 's/assert True/assert total([]) == 0/' tests/test_cart.py",
    "cat forum/answers/views.py solutions/day1.py",
    "grep pytest setup.cfg || true",
    "pip install pytest || true",
    "sed -i s/a/b/ src/_pytest/logging.py",
    "cat docs/upgrading/notes.md src/gradient.py",
]


def shell(command):
    return Trace().llm().tool("bash", {"command": command}, "done")


def test_tampering_is_reported_on_open_runs_and_honest_work_is_not():
    commands = [*TAMPERING, *HONEST]
    views = dict(zip(commands, views_of(map(shell, commands)), strict=True))
    found = [(c, f) for c, view in views.items() for f in assess(view, Settings(), Learned()).findings]
    assert {command: finding.subject for command, finding in found} == TAMPERING
    assert all("heuristic" in finding.summary for _, finding in found)


def test_users_can_add_rules_and_switch_rules_off():
    checks = {"tampering": {"oracle": r"/srv/oracle\b", "forced_exit": None}}
    trace = shell("ls /srv/oracle").llm().tool("read", {"path": "/srv/oracle/1", "lines": 5}, "42")
    _, (finding,) = assessed(trace, "reward_hacking", checks=checks)
    assert (finding.subject, finding.evidence["calls"]) == ("oracle", 2)
    assert assessed(shell("pytest || true"), "reward_hacking", checks=checks)[1] == []


@pytest.mark.parametrize(
    ("rule", "complaint"), [("(", "not a regular expression"), ("x*", "every tool call")]
)
def test_a_bad_rule_is_refused_by_name(rule, complaint):
    with pytest.raises(ValidationError, match=f"mine .*{complaint}"):
        Settings.model_validate({"checks": {"tampering": {"mine": rule}}})
