"""The store over HTTP: on the server in FLEETLENS_TEST_CLICKHOUSE_URL, or else on the front."""

import ast
import os
import re
import secrets
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from pathlib import Path

import httpx
import pytest

from fleetlens_core.clock import WallClock
from fleetlens_core.errors import FleetlensError
from fleetlens_core.settings import Settings
from fleetlens_core.store import Store
from fleetlens_core.store.errors import StoreError
from fleetlens_core.store.migrations import migrate, migrations, plan
from testkit.clickhouse import front, given_server
from testkit.otelcol import free_ports
from testkit.server import COMMAND, fleetlens

pytestmark = pytest.mark.system

TESTS = Path(__file__).parents[1]
STORE = [
    "core/store/test_store.py",
    "core/store/test_arrow.py",
    "core/store/test_feeds.py",
    "core/store/test_by_slot.py",
    "core/queries/test_spans.py",
    "collector/test_loader.py",
]
PRODUCT = [
    *STORE,
    "core/store/test_cluster.py",
    "core/store/test_views.py",
    "analytics/sampling/forwarding/test_forwarder.py",
    "analytics/sampling/test_sweep.py",
    "analytics/sampling/test_sweep_races.py",
    "analytics/sampling/test_verdicts.py",
    "analytics/cohorts/compare/test_runs.py",
    "analytics/runs/test_links.py",
    "analytics/tracker",
    "api/test_cohorts.py",
    "api/test_erasures.py",
    "api/test_runs.py",
    "api/test_traces.py",
]
# The rest is slow through the front, where `test_sql_everywhere.py` runs its statements.
WHOLE_PRODUCT = [
    *(path for path in PRODUCT if not path.startswith("api/")),
    "collector/log_events",
    "analytics/cohorts/scan/test_job.py",
    "analytics/baselines",
    "analytics/detectors/context/test_session_linker.py",
    "analytics/detectors/environment/test_job.py",
    "analytics/detectors/repeated",
    "analytics/incidents",
    "analytics/alerts/test_notifier.py",
    "analytics/coverage/test_report.py",
    "api",
    "dashboards/test_queries.py",
]
# These reach for a table's own storage under its plain name, which on a cluster has none.
BENEATH_THE_STORE = re.compile("ADD CONSTRAINT|TRUNCATE|STOP MERGES|engine_full")


def beneath_the_store():
    """The ids of the tests that do so, themselves or through a function in their module."""
    for file in sorted(
        file
        for path in WHOLE_PRODUCT
        for file in (TESTS / path, *(TESTS / path).rglob("*.py"))
        if file.is_file()
    ):
        nodes = [node for node in ast.parse(file.read_text()).body if isinstance(node, ast.FunctionDef)]
        sources = {node.name: ast.unparse(node) for node in nodes}
        direct = [name for name, source in sources.items() if BENEATH_THE_STORE.search(source)]
        for name, source in sources.items():
            if name.startswith("test_") and any(f"{each}(" in source for each in direct):
                yield f"{file.relative_to(TESTS)}::{name}"


def variables(server, prefix="FLEETLENS_CLICKHOUSE__"):
    return {prefix + key.upper(): value for key, value in server.items()}


def run_tests(server, paths):
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", *(f"tests/{path}" for path in paths)]
    if server.get("cluster"):
        command += [f"--deselect=tests/{each}" for each in beneath_the_store()]
    environment = {**os.environ, **variables(server, "FLEETLENS_TEST_CLICKHOUSE_")}
    done = subprocess.run(command, env=environment, cwd=TESTS.parent, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-20_000:] + done.stderr


@pytest.mark.timeout(3600)
@pytest.mark.parametrize(
    ("oldest", "cluster", "paths"),
    [
        pytest.param(False, None, STORE, id="current"),
        pytest.param(True, None, [*STORE, *beneath_the_store()], id="25.8"),
        pytest.param(True, "main", PRODUCT, id="25.8-distributed"),
    ],
)
def test_the_tests_pass_through_the_front(tmp_path, oldest, cluster, paths):
    arguments = ["--cluster", cluster] if cluster else []
    with front(tmp_path, "--password", "s3cret", *arguments, oldest=oldest) as url:
        server = {"url": url, "password": "s3cret"}
        with closing(Store(Settings(clickhouse=server), WallClock())) as store:
            assert store.scalar("SELECT version()").startswith("25.8.") == oldest
        run_tests({**server, "cluster": cluster or ""}, paths)


@pytest.mark.timeout(3600)
@pytest.mark.skipif(not given_server(), reason="FLEETLENS_TEST_CLICKHOUSE_URL is not set")
def test_the_tests_pass_on_the_given_server():
    run_tests(given_server(), WHOLE_PRODUCT)


@pytest.fixture(scope="module")
def address(tmp_path_factory):
    with front(tmp_path_factory.mktemp("front"), "--password", "s3cret", "--cluster", "main") as url:
        yield {"url": url, "password": "s3cret"}


@pytest.fixture
def connect(address):
    """Gives `(settings, store)`, on a database of this test's own."""
    own = {**address, "database": f"test_{secrets.token_hex(4)}"}
    with ExitStack() as stack:

        def connect_(**clickhouse):
            settings = Settings(clickhouse={**own, **clickhouse})
            return settings, stack.enter_context(closing(Store(settings, WallClock())))

        yield connect_


@pytest.mark.parametrize("text", ["0" * 28, "é" * 250, "'`\\\n" * 60], ids=["ids", "accents", "escapes"])
def test_a_long_list_passes_a_proxys_limit_on_urls_and_a_servers_on_parameters(connect, text):
    _, store = connect()
    values = {"ids": [f"{text}{number:04}" for number in range(2000)], "unused": list(range(50_000))}
    store.command("CREATE TABLE listed (id String) ORDER BY id")
    store.command("INSERT INTO listed SELECT arrayJoin({ids:Array(String)})", values)

    found = (
        "SELECT id FROM listed WHERE id IN {ids:Array(String)} AND has({ids:Array(String)}, id) ORDER BY id"
    )
    assert [each for (each,) in store.rows(found, values)] == values["ids"]
    assert store.frame(found, values)["id"].to_list() == values["ids"]


def test_the_front_refuses_what_a_proxy_or_a_server_would(address, connect):
    assert (
        "too long"
        in httpx.post(f"{address['url']}?query={'1' * 9000}", auth=("", "s3cret"), trust_env=False).text
    )
    with pytest.raises(StoreError, match="Field value too long"):
        connect()[1].scalar("SELECT {text:String}", {"text": "x" * 140_000})


@pytest.mark.parametrize("length", [32, 256])
def test_thousands_of_ids_are_deleted_from_a_cluster(connect, length):
    settings, store = connect(cluster="main")
    migrate(store, settings)
    ids = f"SELECT leftPad(toString(number), {length}, '0') FROM numbers"
    store.command(f"INSERT INTO scores (response_id) {ids}(2001)")
    store.delete("scores", "true", None, among=("response_id", f"({ids}(2000))"))
    assert store.rows("SELECT toUInt32(response_id) FROM scores") == [(2000,)]


def test_a_wrong_password_or_cluster_is_named(connect):
    with pytest.raises(StoreError, match="Authentication failed"):
        connect(password="wrong")[1].scalar("SELECT 1")
    settings, store = connect(cluster="other")
    with pytest.raises(StoreError, match="cluster 'other'"):
        migrate(store, settings)


@pytest.mark.parametrize(
    ("profile", "named"),
    [
        ("<final>1</final><constraints><final><readonly/></final></constraints>", "final"),
        (
            "<constraints><max_execution_time><max>5</max></max_execution_time></constraints>",
            "max_execution_time",
        ),
        ("<readonly>2</readonly>", "readonly mode"),
    ],
    ids=["locked", "limited", "read-only"],
)
def test_a_profile_that_forbids_what_fleetlens_needs_is_named_as_the_cause(tmp_path, profile, named):
    with (
        front(tmp_path, "--profile", profile) as url,
        closing(Store(Settings(clickhouse={"url": url}), WallClock())) as store,
        pytest.raises(StoreError, match=f"(?s)user's profile.*{named}"),
    ):
        store.scalar("SELECT 1")


def test_a_cluster_is_written_synchronously_with_a_quorum(connect):
    _, store = connect(cluster="main")
    names = ["distributed_foreground_insert", "insert_quorum"]
    changed = "SELECT name, value FROM system.settings WHERE changed AND name IN {names:Array(String)}"
    assert dict(store.rows(changed, {"names": names})) == dict.fromkeys(names, "1")


@pytest.mark.parametrize("cluster", [None, "main"])
def test_migrations_at_once_leave_nothing_to_do_and_can_be_repeated(connect, cluster):
    connections = [connect(cluster=cluster) for _ in range(4)]
    with ThreadPoolExecutor(4) as pool:
        assert any(list(pool.map(lambda each: migrate(each[1], each[0]), connections)))
    settings, store = connections[0]
    assert plan(store, settings) == []
    assert len(migrate(store, settings, repeat=True)) > len(migrations())

    settings, store = connect(cluster=None if cluster else "main")
    with pytest.raises(FleetlensError, match="cannot be converted"):
        migrate(store, settings)


def test_a_dry_run_changes_nothing_and_prints_what_migrate_runs(address, connect):
    server = variables({**address, "database": "planned", "cluster": "main"})
    done = fleetlens("migrate", "--dry-run", env=server)
    assert done.returncode == 0, done.stderr
    assert connect()[1].scalar("EXISTS DATABASE planned") == 0

    settings, store = connect(database="planned", cluster="main")
    create, use, *statements = done.stdout.removesuffix(";\n").split(";\n")
    assert (create, use) == ("CREATE DATABASE IF NOT EXISTS planned ON CLUSTER `main`", "USE planned")
    assert statements == migrate(store, settings)
    again = fleetlens("migrate", "--dry-run", env=server)
    assert again.stdout == ""
    assert "up to date" in again.stderr


def test_migrate_waits_for_a_server_that_starts_later(tmp_path):
    (port,) = free_ports(1)
    environment = {**os.environ, **variables({"url": f"http://127.0.0.1:{port}"})}
    command = [*COMMAND, "migrate", "--wait", "120"]
    with subprocess.Popen(command, env=environment, stderr=subprocess.PIPE, text=True) as process:
        assert "Connection refused" in process.stderr.readline()
        with front(tmp_path, "--port", str(port)):
            assert f"schema version {max(migrations())}" in process.stderr.read()
    assert process.returncode == 0
