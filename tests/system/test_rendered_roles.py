"""The chart's pods as local processes, with the commands, variables and settings that it renders."""

import base64
import os
import random
import re
import signal
import subprocess
import time
from collections import Counter
from contextlib import ExitStack, closing

import httpx
import pytest
import yaml

from fleetlens_core.clock import MINUTE, WallClock
from fleetlens_core.settings import Settings
from fleetlens_core.store import Store
from testkit.api import every_item
from testkit.clickhouse import front, given_server
from testkit.otelcol import free_ports
from testkit.server import COMMAND, Server, eventually, fleetlens
from testkit.traces import Trace
from tests.support.incidents import looping
from tests.support.kubernetes import Tools
from tests.support.loops import calling
from tests.support.receiver import Receiver

pytestmark = [pytest.mark.system, pytest.mark.timeout(1200)]

SETTINGS = {"sampling": {"settle": "2s", "idle_timeout": "10s"}}
RUNS = 90
# When a run arrived, and why it was kept: its place among the first of its kind depends on arrival.
ARRIVAL = {"first_seen", "kept", "keep_reason", "keep_rule", "weight"}


class Pod:
    """Does a kubelet's part. Only the mount points, the address and the ports differ from the manifest."""

    def __init__(self, directory, objects, role, index):
        kind = {"api": "Deployment", "backup": "CronJob"}.get(role, "StatefulSet")
        workload = objects[kind, f"fleetlens-{role}"]
        self._spec = workload["spec"].get("jobTemplate", workload)["spec"]["template"]["spec"]
        self._objects, self._index = objects, index
        self._root = directory / f"{role}-{index}"
        self._root.mkdir(exist_ok=True)
        self._ports = free_ports(3)
        self.url, self.otlp = (f"http://127.0.0.1:{port}" for port in self._ports[:2])
        self.log = self._root / "log"
        self.process = None
        # As in the image, which has neither.
        (self._root / "sitecustomize.py").write_text("import sys\nsys.modules.update(chdb=None, pandas=None)")

    def initialise(self):
        first = self._spec.get("initContainers")
        self.process = first and self._run(*first)

    def start(self):
        flags = zip(("--port", "--otlp-http-port", "--otlp-grpc-port"), map(str, self._ports), strict=True)
        (container,) = self._spec["containers"]
        self.process = self._run(container, "--host", "127.0.0.1", *(part for flag in flags for part in flag))

    def complete(self):
        """Run a job's pod to its end, and give the last line of its log."""
        self.process = self._run(*self._spec["containers"])
        assert self.process.wait(300) == 0, self.log.read_text()
        return self.log.read_text().splitlines()[-1]

    def update_secrets(self):
        """A running pod's Secret volumes follow the Secret. Its variables do not."""
        for volume in (volume for volume in self._spec["volumes"] if "secret" in volume):
            for item in volume["secret"]["items"]:
                new = self._root / "new"
                new.write_text(secret(self._objects, volume["secret"]["secretName"], item["key"]))
                new.replace(self._root / volume["name"] / item["path"])

    def ready(self):
        assert self.process.poll() is None, self.log.read_text()
        path = self._spec["containers"][0]["readinessProbe"]["httpGet"]["path"]
        try:
            return httpx.get(self.url + path, trust_env=False, timeout=30).is_success
        except httpx.TransportError:
            return False

    def stop(self):
        self.process.terminate()
        assert self.process.wait(self._spec["terminationGracePeriodSeconds"]) == 0, self.log.read_text()

    def kill(self):
        if self.process:
            self.process.kill()
            self.process.wait()

    def _run(self, container, *further):
        mounts = {mount["mountPath"]: self._root / mount["name"] for mount in container["volumeMounts"]}
        mounts.pop("/tmp")  # the tests' own directories may be there

        def relocate(text):
            return re.sub(
                "|".join(sorted(mounts, key=len, reverse=True)), lambda path: str(mounts[path[0]]), text
            )

        for path in mounts.values():
            path.mkdir(exist_ok=True)
        for volume in (volume for volume in self._spec["volumes"] if "configMap" in volume):
            for name, text in self._objects["ConfigMap", volume["configMap"]["name"]]["data"].items():
                (self._root / volume["name"] / name).write_text(relocate(text))
        self.update_secrets()
        assert self._spec["enableServiceLinks"] is False
        variables = {variable["name"]: self._value(variable) for variable in container["env"] or []}
        imports = os.pathsep.join(filter(None, [str(self._root), os.environ.get("PYTHONPATH")]))
        environment = {**os.environ, **variables, "PYTHONPATH": imports}
        with self.log.open("a") as log:
            command = [*COMMAND, *map(relocate, container["args"]), *further]
            return subprocess.Popen(command, env=environment, cwd=self._root, stdout=log, stderr=log)

    def _value(self, variable):
        if "value" in variable:
            return variable["value"]
        if reference := variable["valueFrom"].get("secretKeyRef"):
            return secret(self._objects, reference["name"], reference["key"])
        field = variable["valueFrom"]["fieldRef"]["fieldPath"]
        return {"metadata.labels['apps.kubernetes.io/pod-index']": str(self._index)}[field]


def bring_up(*pods):
    """Their init containers all run at once, as on a first install."""
    for pod in pods:
        pod.initialise()
    for pod in pods:
        assert pod.process is None or pod.process.wait(300) == 0, pod.log.read_text()
    for pod in pods:
        pod.start()
    for pod in pods:
        eventually(pod.ready, seconds=240)


def secret(objects, name, key):
    return base64.b64decode(objects["Secret", name]["data"][key]).decode()


def fleet_of(rng):
    """Healthy, looping, failed and rootless runs."""
    traces = []
    for number in range(RUNS):
        trace = Trace(f"agent-{number % 3}", at=time.time_ns() - 5 * MINUTE, rng=rng)
        if number % 6 == 0:
            calling([("search", {"q": "refund"}, "no results")] * 12, trace)
        else:
            calling([("read", {"page": page}, f"page {page}") for page in range(rng.randint(1, 5))], trace)
        traces.append(trace if number % 10 == 9 else trace.root(error="boom" if number % 7 == 0 else None))
    return traces


def sprayed(traces, rng):
    """Requests of up to three spans, in no order, so that every run straddles every event."""
    requests = [t.request(t.spans[at : at + 3]) for t in traces for at in range(0, len(t.spans), 3)]
    rng.shuffle(requests)
    return [request.SerializeToString() for request in requests]


def settled(api, traces):
    """Runs and findings, once every span is counted and every run is closed."""

    def runs():
        found = every_item(api, "/api/v1/runs", limit=1000)
        closed = [run for run in found if run["state"] != "open"]
        return sum(run["spans"] for run in closed) >= sum(len(trace.spans) for trace in traces) and found

    found = sorted(eventually(runs, seconds=240, every=2), key=lambda run: run["trace_id"])
    findings = every_item(api, "/api/v1/findings", limit=1000)
    return (
        [{key: value for key, value in run.items() if key not in ARRIVAL} for run in found],
        sorted(findings, key=lambda finding: finding["id"]),
    )


@pytest.fixture
def clickhouse(tmp_path):
    with ExitStack() as stack:
        server = given_server() or {
            "url": stack.enter_context(front(tmp_path / "front", "--password", "s3cret")),
            "password": "s3cret",
        }
        server["database"] = f"test_roles_{os.getpid()}"
        yield server
        with closing(Store(Settings(clickhouse=server), WallClock())) as store:
            store.command(f"DROP DATABASE {server['database']}{store.on_cluster} SYNC")


@pytest.fixture
def pager():
    with Receiver() as receiver:
        yield receiver


def gauge(client, pod, name):
    return float(re.search(rf"^{name} (\S+)", client.get(f"{pod.url}/metrics").text, re.MULTILINE)[1])


def lose_two_leaders(analytics, reader, pager, spray):
    """Kill the leader for good, and pause the next one just before it pages. Return the loops that were sent.

    `spray(part, loop)` sends a part of the other runs, and the loop if one is given.
    """

    def leader():
        return eventually(lambda: [pod for pod in analytics if gauge(reader, pod, "fleetlens_leader")])[0]

    def paged(loop):
        return any(each.json["data"]["agent"] == loop.agent for each in pager.accepted)

    loops = [looping(time.time_ns(), agent=name, tool=name).root() for name in ("killed", "paused")]
    (killed := leader()).kill()
    analytics.remove(killed)
    spray(0, loops[0])
    eventually(lambda: paged(loops[0]))

    paused = leader()
    spray(1, loops[1])
    eventually(lambda: any(each["agent"] == "paused" for each in every_item(reader, "/api/v1/incidents")))
    paused.process.send_signal(signal.SIGSTOP)
    spray(2)
    eventually(lambda: paged(loops[1]))
    paused.process.send_signal(signal.SIGCONT)
    eventually(lambda: "lease ran out" in paused.log.read_text() and gauge(reader, paused, "fleetlens_slots"))
    assert not gauge(reader, paused, "fleetlens_leader")
    return loops


def test_roles_that_are_killed_paused_and_rescaled_give_the_single_process_result(
    tmp_path, clickhouse, pager
):
    rng = random.Random(9)
    traces = fleet_of(rng)
    requests = sprayed(traces, rng)
    with Server(tmp_path / "single", SETTINGS) as single:
        for trace in traces:
            single.send(trace)
        expected_runs, expected_findings = settled(single.api, traces)
    assert len(expected_runs) == RUNS
    assert {run["state"] for run in expected_runs} == {"complete", "incomplete"}
    assert sum(finding["kind"] == "loop" for finding in expected_findings) == RUNS // 6

    external = {key: value for key, value in clickhouse.items() if key != "password"}
    values = {
        "settings": {**SETTINGS, "alerts": {"destinations": [{"type": "webhook", "url": pager.url}]}},
        "clickhouse": {"external": {**external, "passwordSecret": {"name": "given", "key": "password"}}},
        "prometheusRule": {"enabled": True},
    }
    two, three = (Tools(tmp_path).render({**values, "analytics": {"replicas": n}}) for n in (2, 3))
    two["Secret", "given"] = {"data": {"password": base64.b64encode(clickhouse.get("password", "").encode())}}
    three |= {key: each for key, each in two.items() if key[0] == "Secret"}  # as an upgrade keeps them

    with ExitStack() as stack:

        def launch(objects, role, index):
            pod = Pod(tmp_path, objects, role, index)
            stack.callback(pod.kill)
            return pod

        def client(scope, **options):
            headers = {"Authorization": f"Bearer {secret(two, 'fleetlens', f'{scope}-token')}"}
            return stack.enter_context(httpx.Client(headers=headers, timeout=60, trust_env=False, **options))

        def spray(share, targets):
            for body in share:
                for _ in range(2 if rng.random() < 0.1 else 1):  # as after a lost acknowledgement
                    url = f"{rng.choice(targets).otlp}/v1/traces"
                    headers = {"Content-Type": "application/x-protobuf"}
                    agent.post(url, content=body, headers=headers).raise_for_status()

        collectors = [launch(two, "collector", index) for index in range(3)]
        analytics = [launch(two, "analytics", index) for index in range(2)]
        api = launch(two, "api", 0)
        bring_up(*collectors, *analytics, api)
        agent, reader = client("ingest"), client("read", base_url=api.url)
        shares = [requests[part::9] for part in range(9)]

        spray(shares[0], collectors)
        eventually(lambda: every_item(reader, "/api/v1/runs", limit=1000))
        spray(shares[1], collectors)
        collectors[1].kill()
        spray(shares[2], collectors[::2])

        # As a StatefulSet does it: the new pod, then each old one from the last, so the layouts overlap.
        analytics.append(launch(three, "analytics", 2))
        bring_up(collectors[1], analytics[2])
        for index, share in ((1, shares[3]), (0, shares[4])):
            spray(share, collectors)
            analytics[index].stop()
            analytics[index] = launch(three, "analytics", index)
            bring_up(analytics[index])

        def spray_with(part, *loops):
            spray([*shares[5 + part], *(loop.request().SerializeToString() for loop in loops)], collectors)

        loops = lose_two_leaders(analytics, reader, pager, spray_with)
        spray(shares[8], collectors)
        collectors.pop().stop()  # a scale-down, after which nothing may be left in its spool

        runs, findings = settled(reader, [*traces, *loops])
        added = {loop.id for loop in loops}
        assert [run for run in runs if run["trace_id"] not in added] == expected_runs
        assert [each for each in findings if each["trace_id"] not in added] == expected_findings
        pages = Counter(
            (each.json["type"], each.json["data"]["agent"], each.json["data"]["kind"])
            for each in pager.requests
        )
        assert set(pages.values()) == {1}, pages

        pods = [*collectors, *analytics, api]
        assert [pod.log.read_text() for pod in pods if "Traceback" in pod.log.read_text()] == []
        metrics = "".join(reader.get(f"{pod.url}/metrics").text for pod in pods)
        rules = yaml.safe_dump(two["PrometheusRule", "fleetlens"]["spec"], width=1000)
        watched = re.findall(r'(fleetlens_\w+)\{[^}]*?(?:, (\w+="\w+"))?\}', rules)
        assert watched
        for name, label in watched:
            # A metric of faults has no series until there is one.
            wanted = rf"^{name}\{{[^}}]*{label}" if label else rf"^# TYPE {name} "
            assert re.search(wanted, metrics, re.MULTILINE), (name, label)


def test_a_renewed_token_reaches_a_running_pod(tmp_path):
    with front(tmp_path / "front") as url, ExitStack() as stack:
        objects = Tools(tmp_path).render({"clickhouse": {"external": {"url": url}}})
        api = Pod(tmp_path, objects, "api", 0)
        stack.callback(api.kill)
        bring_up(api)

        def accepted(token):
            headers = {"Authorization": f"Bearer {token}"}
            return httpx.get(
                f"{api.url}/api/v1/runs", headers=headers, trust_env=False, timeout=30
            ).is_success

        old, new = secret(objects, "fleetlens", "read-token"), "n" * 40
        assert accepted(old)
        objects["Secret", "fleetlens"]["data"]["read-token"] = base64.b64encode(new.encode())
        api.update_secrets()
        eventually(lambda: accepted(new), seconds=60)
        assert not accepted(old)


def test_the_backup_jobs_backup_can_be_restored(tmp_path):
    traces = fleet_of(random.Random(9))[:8]
    with front(tmp_path / "front") as url:
        settings = {**SETTINGS, "clickhouse": {"url": url}}
        backup = {"enabled": True, "url": str(tmp_path / "front" / "backups")}
        objects = Tools(tmp_path).render({"clickhouse": {"external": {"url": url}}, "backup": backup})
        with Server(tmp_path / "before", settings) as server:
            for trace in traces:
                server.send(trace)
            expected = settled(server.api, traces)
            address = Pod(tmp_path, objects, "backup", 0).complete()

        with closing(Store(Settings(clickhouse={"url": url}), WallClock())) as store:
            store.command("DROP DATABASE fleetlens SYNC")
        restored = fleetlens("restore", address, "--config", server.config)
        assert restored.returncode == 0, restored.stderr
        with Server(tmp_path / "after", settings) as server:
            assert settled(server.api, traces) == expected
