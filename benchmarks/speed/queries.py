"""Times the API and the pages on an embedded store that holds 10 million runs from one week.

Requests go through the whole app in this process, one at a time, with the files in the page cache. Merges
are stopped, so that old versions of rows stay in the table. Answers are checked against plain SQL.
"""

import argparse
import json
import math
import random
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.speed.past_runs import AGENTS
from benchmarks.speed.past_store import HOT_WINDOW, NOW, Past, opened
from fleetlens_core.clock import DAY, HOUR, rfc3339
from testkit.api import api_client

RUNS = 10_000_000
DAYS = 7
_SUPERSEDED = 0.2  # of the last day's runs
_REQUESTS = 20
_PAGE = 50
_LAST_DAY = f"started_at >= {NOW - DAY} AND started_at < {NOW}"


def fill(past, settings):
    past.make_models(settings)

    def add(stretch):
        past.add_runs(*stretch, superseded=_SUPERSEDED if stretch[0] >= NOW - DAY else 0)
        past.add_spans(*stretch)

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(add, past.stretches()))


class Questions:
    """Each public method returns a request's path and parameters, and a check of its answer."""

    def __init__(self, past, client):
        self._past, self._store, self._client = past, past.store, client
        self._rng = random.Random(0)
        self._truths = {}

    def _truth(self, sql):
        if sql not in self._truths:
            self._truths[sql] = self._store.rows(sql)
        return self._truths[sql]

    def _list(self, parameters, condition, order="first_seen", skip=0):
        def check(answer):
            sql = f"SELECT trace_id FROM runs WHERE {condition} ORDER BY {order} DESC, trace_id"
            expected = [each for (each,) in self._truth(f"{sql} LIMIT {skip}, {_PAGE}")]
            assert expected
            assert [run["trace_id"] for run in answer.json()["items"]] == expected

        return "/api/v1/runs", {"limit": _PAGE, **parameters}, check

    def run_list(self):
        return self._list({}, "1")

    def run_list_fifth_page(self):
        page = {"limit": 4 * _PAGE}
        return self._list(
            {"cursor": self._client.get("/api/v1/runs", params=page).json()["next"]}, "1", skip=200
        )

    def run_list_of_an_agents_failures(self):
        agent = self._rng.choice(AGENTS)
        return self._list({"agent": agent, "outcome": "failed"}, f"agent = '{agent}' AND outcome = 'failed'")

    def run_list_of_a_tenant(self):
        tenant = f"tenant-{self._rng.randrange(100)}"
        return self._list({"dimension": f"tenant={tenant}"}, f"dimensions['tenant'] = '{tenant}'")

    def run_list_with_loops(self):
        return self._list({"kind": "loop"}, "has(finding_kinds, 'loop')")

    def run_list_of_a_session(self):
        session = self._of_run(self._any_id(), "session_id")
        return self._list({"session_id": session}, f"session_id = '{session}'")

    def run_list_of_an_earlier_day(self):
        until = NOW - self._rng.randrange(24, 24 * (DAYS - 1)) * HOUR
        times = {"since": rfc3339(until - DAY), "until": rfc3339(until)}
        return self._list(times, f"started_at >= {until - DAY} AND started_at < {until}")

    def run_list_of_the_days_dearest(self):
        return self._list(
            {"sort": "-cost_usd", "since": rfc3339(NOW - DAY)}, _LAST_DAY, "toInt64(cost_usd * 1e9)"
        )

    def run_list_of_the_dearest_ever(self):
        return self._list({"sort": "-cost_usd"}, "1", "toInt64(cost_usd * 1e9)")

    def run_list_that_nothing_matches(self):
        def check(answer):
            assert answer.json()["items"] == []

        return "/api/v1/runs", {"dimension": "tenant=nobody"}, check

    def _any_id(self, since=0):
        return self._past.trace_ids([self._rng.randrange(self._past.number_at(since), RUNS)])[0]

    def _of_run(self, trace_id, column):
        return self._store.scalar(f"SELECT {column} FROM summaries WHERE trace_id = '{trace_id}'")

    def one_run(self):
        trace_id = self._any_id()

        def check(answer):
            spans = self._of_run(trace_id, "spans")
            assert (answer.json()["spans"], answer.json()["state"]) == (spans, "complete")

        return f"/api/v1/runs/{trace_id}", {}, check

    def _trace(self, trace_id):
        def check(answer):
            assert len(answer.json()["spans"]) == self._of_run(trace_id, "spans")

        return f"/api/v1/traces/{trace_id}", {}, check

    def one_hot_trace(self):
        return self._trace(self._any_id(since=NOW - HOT_WINDOW))

    def one_kept_trace(self):
        after = self._rng.randbytes(16).hex()
        sql = f"SELECT trace_id FROM spans WHERE trace_id < '{after}' ORDER BY trace_id DESC LIMIT 1"
        return self._trace(self._store.scalar(sql))

    def _chart(self, metric, by, value):
        def check(answer):
            expected = self._truth(
                f"SELECT dimensions['{by}'], count(), uniqExact(session_id), avg({value} AS x) FROM runs"
                f" WHERE {_LAST_DAY} AND state != 'open' AND x IS NOT NULL GROUP BY 1 ORDER BY 2 DESC, 1"
            )
            items = answer.json()["items"]
            assert len(items) == min(len(expected), 50)
            for item, (name, runs, sessions, mean) in zip(items, expected, strict=False):
                assert (item["cohort"][by], item["runs"], item["sessions"]) == (name, runs, sessions)
                assert math.isclose(item["value"], mean)
                assert sum(point["runs"] for point in item["series"]) == runs

        return "/api/v1/cohorts", {"metric": metric, "by": by, "step": 3600}, check

    def days_chart_of_failures_by_agent(self):
        return self._chart("failure_rate", "agent", "if(outcome = 'unknown', NULL, outcome = 'failed')")

    def days_chart_of_a_score_by_prompt_version(self):
        score = "if(mapContains(scores, 'success'), scores['success'], NULL)"
        return self._chart("score:success", "prompt_version", score)

    def days_chart_of_cost_by_model(self):
        return self._chart("cost_usd", "model", "cost_usd")

    def _page(self, path):
        def check(answer):
            [(runs,)] = self._truth(
                f"SELECT countIf(mapContains(scores, 'success') OR '{path}' = '/') FROM runs"
                f" WHERE {_LAST_DAY} AND agent = '{AGENTS[0]}'"
            )
            assert f"{runs:,}" in answer.text

        return path, {}, check

    def fleet_page(self):
        return self._page("/")

    def cohorts_page(self):
        return self._page("/cohorts")


def _milliseconds(store, client, question):
    """Return the median and p95 time of a request. The first request is a warm-up, and is not counted."""
    taken = []
    for _ in range(_REQUESTS + 1):
        path, parameters, check = question()
        # Otherwise a repeated filter would skip the rows that it did not match last time.
        store.command("SYSTEM DROP QUERY CONDITION CACHE")
        began = time.perf_counter()
        answer = client.get(path, params=parameters)
        taken.append((time.perf_counter() - began) * 1000)
        assert answer.status_code == 200, answer.text
        check(answer)
    taken = sorted(taken[1:])
    return {
        "median_ms": round(taken[len(taken) // 2]),
        "p95_ms": round(taken[math.ceil(0.95 * len(taken)) - 1]),
    }


def measure(directory=None, only=""):
    with tempfile.TemporaryDirectory() as scratch, opened(directory or Path(scratch)) as (settings, store):
        past = Past(store, RUNS, DAYS * DAY)
        store.command("SYSTEM STOP MERGES")
        if not store.scalar("SELECT count() FROM summaries"):
            fill(past, settings)
        store.clock.move_to(NOW)
        stored = {
            table: store.scalar(f"SELECT count() FROM {table}")
            for table in ("trace_index", "summaries", "findings", "hot_spans", "spans")
        }
        assert stored.pop("trace_index") == RUNS
        with api_client(settings, store) as client:
            questions = Questions(past, client)
            names = [name for name in vars(Questions) if not name.startswith("_") and only in name]
            times = {name: _milliseconds(store, client, getattr(questions, name)) for name in names}
    return {"runs": RUNS, "days": DAYS, "rows": stored, "requests_each": _REQUESTS, "requests": times}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data-dir", type=Path, help="keep the store here, and reuse it on later runs")
    parser.add_argument("--only", default="", help="run only the requests whose names contain this text")
    arguments = parser.parse_args()
    print(json.dumps(measure(arguments.data_dir, arguments.only)))
