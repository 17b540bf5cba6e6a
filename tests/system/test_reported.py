"""The inputs that are shaped like public bug reports, and people's saved files, through the commands."""

import contextlib
import json
import re

import pytest

from testkit.api import every_item
from testkit.datasets import DATA
from testkit.server import Server, eventually, fleetlens
from tests.support import shared

pytestmark = [pytest.mark.system, shared.needs_data]

REPORTED = DATA / "reported"


def inputs():
    return sorted(path for path in REPORTED.iterdir() if path.name != "expected.json")


def differences(runs):
    """Return, for each case that is wrong, what was expected and what was found."""
    wrong = {}
    for name, case in json.loads((REPORTED / "expected.json").read_text()).items():
        own = [
            r
            for r in runs
            if r["trace_id"] in case["trace_ids"] or r["session_id"] == case.get("session_id", 0)
        ]
        if len(own) != 1:
            wrong[name] = f"{len(own)} runs"
            continue
        kinds = set(own[0]["finding_kinds"])
        for field, wanted in case["expect"].items():
            if field == "findings":
                is_right = kinds >= set(wanted)
            elif field == "no_findings":
                is_right = kinds.isdisjoint(wanted)
            else:
                is_right = own[0][field] == pytest.approx(wanted, abs=1e-6)
            if not is_right:
                wrong[f"{name}.{field}"] = wanted, own[0].get(field, kinds)
    tagged = [(r["dimensions"].get("prompt_version"), r["dimensions"].get("tenant")) for r in runs]
    return wrong if ("v7", "acme") in tagged else wrong | {"langgraph_metadata": "no dimensions"}


def test_analyze_gives_the_expected_results():
    done = fleetlens("analyze", "--json", *inputs())
    assert done.returncode == 0, done.stderr
    assert differences(json.loads(done.stdout)["runs"]) == {}


def test_serve_gives_the_expected_results(tmp_path):
    with Server(tmp_path, {"sampling": {"settle": "1s", "idle_timeout": "2s"}}) as server:
        done = fleetlens("send", "--url", server.http_url, *inputs())
        assert done.returncode == 0, done.stderr

        def wrong():
            return differences(every_item(server.api, "/api/v1/runs", limit=1000))

        with contextlib.suppress(AssertionError):  # the assertion below says what differs
            eventually(lambda: not wrong(), every=2)
        assert wrong() == {}


def test_analyze_gives_the_counts_of_the_saved_files():
    table = (DATA / "files/README.md").read_text()
    rows = re.findall(r"^\| (\S+\.json) .* \| (\d+) \| ([\d,]+), ([\d,]+) \|$", table, re.MULTILINE)
    done = fleetlens("analyze", "--json", *(DATA / "files" / name for name, *_ in rows))
    assert (done.returncode, len(rows)) == (0, 4), done.stderr
    found = [(r["llm_calls"], r["input_tokens"], r["output_tokens"]) for r in json.loads(done.stdout)["runs"]]
    assert sorted(found) == sorted(tuple(int(n.replace(",", "")) for n in counts) for _, *counts in rows)
