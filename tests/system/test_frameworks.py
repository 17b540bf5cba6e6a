"""Every framework's scenarios through the real commands."""

import contextlib
import json
import random

import pytest

from testkit.api import every_item
from testkit.server import Server, eventually, fleetlens
from tests.support import shared
from tests.support.truth import differences, requests

pytestmark = [pytest.mark.system, shared.needs_data]


def shuffled_requests(seed):
    paths = [path for scenario in shared.scenarios() for path in requests(scenario)]
    return random.Random(seed).sample(paths, len(paths))


def test_analyze_gives_the_true_counts():
    done = fleetlens("analyze", "--json", *shuffled_requests(1))
    assert done.returncode == 0, done.stderr
    assert differences(shared.scenarios(), json.loads(done.stdout)["runs"]) == {}


def test_serve_gives_the_true_counts(tmp_path):
    with Server(tmp_path) as server:
        for path in shuffled_requests(2):
            server.send(path.read_bytes())

        def wrong():
            return differences(shared.scenarios(), every_item(server.api, "/api/v1/runs", limit=1000))

        with contextlib.suppress(AssertionError):  # the assertion below says what differs
            eventually(lambda: not wrong(), every=2)
        assert wrong() == {}
