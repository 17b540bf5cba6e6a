"""A caller's limits on two shards of the oldest engine.

Both shards are the one engine, so each row is read twice. Marks can be checked there, but counts cannot.
"""

from contextlib import closing

import pytest

from fleetlens_core.clock import SimulatedClock
from fleetlens_core.settings import Settings
from fleetlens_core.store import Store
from fleetlens_core.store.migrations import migrate
from testkit.clickhouse import front
from testkit.traces import START
from tests.support.two_teams import TOKENS, TwoTeams, settings_for
from tests.support.walk import walk

pytestmark = [pytest.mark.system, pytest.mark.timeout(900)]


def test_no_mark_crosses_on_two_shards_of_the_oldest_engine(tmp_path):
    with front(tmp_path / "front", "--cluster", "main", "--shards", "2", oldest=True) as url:
        clickhouse = {"url": url, "cluster": "main"}
        settings = Settings.model_validate({**settings_for(tmp_path), "clickhouse": clickhouse})
        with closing(Store(settings, SimulatedClock(START))) as store:
            migrate(store, settings)
            fleet = TwoTeams(settings, store).play()
            for token, (team, _) in TOKENS.items():
                replies = list(walk(fleet.api, token, fleet.values_for(token)))
                assert [each.request for each in replies if each.status >= 500] == []
                assert [
                    each.request for each in replies if fleet.marks_in(each, fleet.other_team(token))
                ] == []
                with_own_marks = {each.route for each in replies if fleet.marks_in(each, team)}
                assert with_own_marks >= {
                    "GET /api/v1/runs",
                    "GET /api/v1/traces/{trace_id}",
                    "tool incidents",
                }
