"""Every job's and every route's SQL, on two shards and under server profiles that change its meaning.

Both shards are the one engine, so each row is read twice and only errors can be checked there.
"""

import re
import time
from contextlib import closing, contextmanager
from itertools import islice

import pytest
from fastapi import FastAPI
from fastapi.routing import iter_route_contexts

from fleetlens_analytics import pipeline
from fleetlens_analytics.health.repair import Repair
from fleetlens_core.clock import DAY, HOUR, SimulatedClock
from fleetlens_core.model.health import Damage
from fleetlens_core.queries import damage
from fleetlens_core.settings import Settings
from fleetlens_core.store import Store
from fleetlens_core.store.migrations import migrate, migrations, tables
from fleetlens_core.store.migrations.schema import View
from testkit.api import every_item
from testkit.clickhouse import front
from testkit.server import Server, eventually
from testkit.traces import START, Trace
from tests.support.busy_fleet import BusyFleet, destinations, pages
from tests.support.receiver import Receiver
from tests.support.replicas import Replicas

pytestmark = [pytest.mark.system, pytest.mark.timeout(900)]

TWO_SHARDS = ("--cluster", "main", "--shards", "2")
RULES = [{"name": "shell", "action": "keep", "attributes": {"gen_ai.tool.name": "shell"}}]

# Values for query parameters that have no choices in the schema. Each is tried on every route that takes it.
QUERIES = {
    "agent": ["support"],
    "baseline": ["prompt_version=v1"],
    "candidate": ["prompt_version=v2", "prompt_version=unknown"],
    "by": ["prompt_version"],
    "across": ["tenant"],
    "metric": ["score:success", "tokens", "latency_seconds", "loop_rate"],
    "where": ["tenant=tenant-1"],
    "dimension": ["tenant=tenant-1"],
    "session_id": ["long"],
    "q": ["error", "abcdef"],
    "user_id": ["ann"],
    "trace_prefix": ["a"],
    "tool": ["shell"],
    "error": ["timeout"],
    "score": ["success<0.5"],
    "pinned": ["true"],
    "looping": ["true"],
    "model": ["gpt-4o"],
    "environment": ["production"],
    "destination": ["pager"],
    "task_category": ["refund"],
    "failing_score": ["true"],
    "since": ["2026-01-01T00:30:00Z"],
    "step": [600],
    "limit": [2],
}


@contextmanager
def played(directory, *arguments, oldest=False):
    with (
        front(directory, *arguments, oldest=oldest) as url,
        destinations() as (pager, _, values),
        Receiver() as alertmanager,
    ):
        values["alerts"]["destinations"].append({"type": "alertmanager", "url": alertmanager.url})
        values["sampling"]["rules"] = RULES
        clickhouse = {"url": url, "cluster": "main" if "--cluster" in arguments else None}
        settings = Settings.model_validate({**values, "clickhouse": clickhouse})
        with closing(Store(settings, SimulatedClock(START))) as store:
            migrate(store, settings)
            fleet = BusyFleet(settings, store, pager)
            fleet.play()
            yield fleet


def choices(schema, definitions):
    """The values that a schema names, wherever they are nested."""
    if "$ref" in schema:
        return choices(definitions[schema["$ref"].rpartition("/")[2]], definitions)
    inner = [*schema.get("anyOf", []), *([schema["items"]] if "items" in schema else [])]
    return [*schema.get("enum", []), *(value for each in inner for value in choices(each, definitions))]


class Caller:
    """Calls every route that the app has. One that needs a new id or body fails until it is given here."""

    def __init__(self, fleet):
        self._fleet, self._api = fleet, fleet.api
        incidents = every_item(self._api, "/api/v1/incidents")
        findings = {each["kind"]: each["id"] for each in every_item(self._api, "/api/v1/findings")}
        self._ids = {
            "trace_id": [fleet.graded.id, fleet.open_runs[0].id],
            "span_id": [fleet.graded.root_id],
            "incident_id": list(
                {(each["kind"], each["occurrence"] > 1): each["id"] for each in incidents}.values()
            ),
            "finding_id": list(findings.values()),
            "silence_id": [every_item(self._api, "/api/v1/silences")[0]["id"]],
            "erasure_id": [fleet.erasure],
            "name": ["pages.css"],
        }
        self._ids["flood_id"] = [each["flood_id"] for each in incidents if each.get("flood_id")]
        self._api.post(f"/api/v1/runs/{fleet.open_runs[0].id}/stop").raise_for_status()
        actions = ("acknowledge", "stop", "silence", "unsilence", "accept", "close")
        self._bodies = {
            "/api/v1/scores": [{"json": {"trace_id": fleet.graded.id, "name": "late", "value": 1}}],
            "/api/v1/runs/{trace_id}/score": [{"json": {"label": "bad", "reason": "Wrong."}}],
            "/runs/{trace_id}/score": [{"data": {"label": "good"}}],
            "/api/v1/verdicts": [{"json": {"trace_ids": self._ids["trace_id"]}}],
            "/api/v1/silences": [{"json": {"duration": "1h", "kind": "loop"}}],
            "/api/v1/incidents/{incident_id}/silence": [{"json": {"duration": "1h"}}],
            "/api/v1/erasures": [{"json": {"session_id": "long"}}, {"json": {"trace_id": "1" * 32}}],
            "/incidents/{incident_id}": [{"data": {"action": each, "note": "Seen."}} for each in actions],
            "/sign-in": [{"data": {"token": "none"}}],
        }

    def failures(self):
        """Reads go first, since a write may end an incident."""
        routes = [
            (each, method)
            for each in iter_route_contexts(self._api.app.routes)
            for method in each.methods
            if each.path != "/mcp"  # its tools call the same services as the routes
        ]
        assert len(routes) > 40
        found = []
        for route, method in sorted(routes, key=lambda each: each[1] != "GET"):
            replies = list(self._call(route, method))
            found += [f"{method} {each.url}: {each.text[:500]}" for each in replies if each.is_server_error]
            # 409: the store was read, and the incident or the finding has already ended.
            if route.path != "/sign-in" and all(
                each.is_error and each.status_code != 409 for each in replies
            ):
                found.append(f"{method} {route.path} was never answered: {replies[0].text[:500]}")
        return found

    def _call(self, route, method):
        paths = [route.path]
        for name in re.findall(r"\{(\w+)\}", route.path):
            paths = [path.replace(f"{{{name}}}", value) for path in paths for value in self._ids[name]]
        for path in paths:
            if method != "GET":
                for body in self._bodies.get(route.path, [{"json": {}}]):
                    yield self._api.request(method, path, follow_redirects=False, **body)
                continue
            for query in islice(self._queries(route), None if path == paths[0] else 1):
                yield (reply := self._api.get(path, params=query))
                if "limit" in query and reply.headers["content-type"] == "application/json":
                    cursor = reply.json().get("next")
                    yield from [self._api.get(path, params={**query, "cursor": cursor})] if cursor else []

    def _queries(self, route):
        """The required parameters alone, and then with each value of each other one."""
        parameters, definitions = query_parameters(route)
        required = {name: QUERIES[name][0] for name, (_, needed) in parameters.items() if needed}
        yield required
        for name, (schema, _) in parameters.items():
            values = choices(schema, definitions) or QUERIES.get(name) or self._ids.get(name, [])[:1]
            # The choices of a filter share one statement, but each order has its own.
            for value in values if name in ("sort", "metric") else values[-1:]:
                yield {**required, name: value}
        yield required | {name: QUERIES[name][0] for name in parameters if name in QUERIES}


def query_parameters(route):
    """Each one's schema and whether it is required. Pages are not in the app's own schema."""
    app = FastAPI()
    app.add_api_route(route.path, route.endpoint, response_model=None)
    schema = app.openapi()
    listed = schema["paths"][route.path]["get"].get("parameters", [])
    parameters = {
        each["name"]: (each["schema"], each["required"]) for each in listed if each["in"] == "query"
    }
    return parameters, schema.get("components", {}).get("schemas", {})


def test_every_job_route_and_view_runs_on_two_shards_of_the_oldest_engine(tmp_path):
    with played(tmp_path, *TWO_SHARDS, oldest=True) as fleet:
        store = fleet.store
        assert store.scalar("SELECT count() FROM silences") == 2 * store.scalar(
            "SELECT count() FROM silences_local"
        )
        assert store.scalar("SELECT uniqExact(trace_id) FROM steps") > 400

        # A start reads what a running job holds in memory, and some work is due only after hours.
        fleet.pager.status = 200
        for wait in (0, 2 * HOUR):
            fleet.clock.move_to(fleet.clock.now() + wait)
            fleet.restart()
            fleet.send(fleet.open_runs.pop().root(), fleet.trace().llm().root())
            fleet.advance(120, every=60)
        assert store.scalar("SELECT count() FROM spans")

        flood = fleet.loop("flood", 15)
        for number, trace in enumerate(flood):
            trace.agent = f"worker-{number}"
        recurrence = fleet.loop("refund")
        fleet.send(*(trace.root() for trace in (*flood, *recurrence)))
        fleet.advance(60, every=20)
        repair_every_table(fleet)

        assert Caller(fleet).failures() == []
        for view in (each for changes in migrations().values() for each in changes if isinstance(each, View)):
            store.rows(f"SELECT * FROM {view.name} LIMIT 5")
        fleet.clock.move_to(fleet.clock.now() + 2 * DAY)
        fleet.advance(120, every=60)
        for job in pipeline.all_jobs(fleet.settings, store, send=True):
            job.tick()
        replicas = Replicas(fleet.settings, store)
        replicas.wait(80)  # the tracker above had no lease, like an earlier release's
        replicas.run(12, survivor := replicas.add(1, of=2))
        assert survivor.leads


def repair_every_table(fleet):
    """The repair's SQL runs only once damage has been recorded."""
    found = {"file": "part", "partition": str(START // DAY), "rows": 1, "found_at": fleet.clock.now()}
    damage.insert(fleet.store, [Damage(id=each.name, place=each.name, **found) for each in tables()])
    job = Repair(fleet.settings, fleet.store)
    job.tick()
    assert damage.unrepaired(fleet.store) == []


def test_every_job_that_serve_starts_succeeds_on_two_shards(tmp_path):
    with (
        front(tmp_path / "front", *TWO_SHARDS) as url,
        destinations() as (_, _, values),
        Server(tmp_path / "serve", {**values, "clickhouse": {"url": url, "cluster": "main"}}) as server,
    ):

        def by_job(metric):
            found = re.findall(
                rf'^{metric}\{{stage="([^"]+)"\}} (\S+)', server.api.get("/metrics").text, re.M
            )
            return {job: float(value) for job, value in found}

        server.send(Trace(at=time.time_ns()).llm().root())
        eventually(lambda: every_item(server.api, "/api/v1/runs"), seconds=120)
        jobs = by_job("fleetlens_job_failures_total").keys()
        assert len(jobs) > len(pipeline.STAGES)
        succeeded = "fleetlens_job_success_timestamp_seconds"
        eventually(lambda: all(map(by_job(succeeded).get, jobs)), seconds=120)
        assert by_job("fleetlens_job_failures_total") == dict.fromkeys(jobs, 0)
        assert server.api.get("/").is_success


OLD = "<compatibility>23.8</compatibility>"
CHANGED = {
    "join_use_nulls": 1,
    "prefer_column_name_to_alias": 1,
    "aggregate_functions_null_for_empty": 1,
    "empty_result_for_aggregation_by_empty_set": 1,
    "data_type_default_nullable": 1,
    "input_format_defaults_for_omitted_fields": 0,
    "output_format_json_quote_64bit_floats": 1,
    "output_format_arrow_low_cardinality_as_dictionary": 1,
    "final": 1,
    "extremes": 1,
}
PROFILES = {
    "compatibility": OLD + "".join(f"<{name}>{value}</{name}>" for name, value in CHANGED.items()),
    "locked compatibility": f"{OLD}<constraints><compatibility><readonly/></compatibility></constraints>",
}


def results(fleet):
    paths = [f"{name}?limit=1000" for name in ("runs", "findings", "incidents")]
    paths += ["coverage", "cohorts?metric=score:success&by=prompt_version", f"traces/{fleet.graded.id}"]
    return {"pages": pages(fleet.pager), **{path: fleet.api.get(f"/api/v1/{path}").json() for path in paths}}


@pytest.fixture(scope="module")
def usual_results(tmp_path_factory):
    with played(tmp_path_factory.mktemp("front")) as fleet:
        return results(fleet)


@pytest.mark.parametrize("profile", PROFILES)
def test_a_servers_profile_changes_no_result(tmp_path, usual_results, profile):
    with played(tmp_path, "--profile", PROFILES[profile]) as fleet:
        in_force = fleet.store.scalar("SELECT getSetting('compatibility')")
        assert in_force == ("23.8" if "locked" in profile else "")
        assert results(fleet) == usual_results
        assert Caller(fleet).failures() == []
