"""The Helm chart, against a real API server."""

import base64
import hashlib
import json
import os
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path
from xml.etree import ElementTree

import pytest
import yaml

from fleetlens_core.access import Access
from fleetlens_core.caller import Caller
from fleetlens_core.clock import WallClock
from fleetlens_core.settings import Settings
from fleetlens_core.settings.load import load_settings
from fleetlens_core.store import Store
from testkit.api import api_client
from testkit.clickhouse import oldest_engine
from tests.support.kubernetes import CHART, Tools, control_plane
from tests.system import test_dashboards

pytestmark = pytest.mark.system
promtool = test_dashboards.promtool

ROOT = CHART.parents[1]
VALUES = {
    "bundled": {},
    "external": yaml.safe_load((CHART / "ci" / "external-values.yaml").read_text()),
    "everything": yaml.safe_load((CHART / "ci" / "everything-values.yaml").read_text()),
}
COMPOSE = yaml.safe_load((ROOT / "compose.yaml").read_text())["services"]
KINDS = "statefulsets,deployments,services,configmaps,secrets,ingresses,hpa,pdb,networkpolicies"
KINDS += ",servicemonitors,prometheusrules,cronjobs"


@pytest.fixture
def tools(tmp_path):
    return Tools(tmp_path)


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with control_plane(tmp_path_factory.mktemp("kubernetes")) as tools:
        for kind in ("ServiceMonitor", "PrometheusRule"):
            tools.run("kubectl", "create", "-f", "-", stdin=open_definition(kind))
        tools.run("kubectl", "wait", "--for=condition=Established", "crd", "--all")
        yield tools


def open_definition(kind):
    """In place of the Prometheus Operator's own definition. It accepts any fields."""
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": f"{kind.lower()}s.monitoring.coreos.com"},
        "spec": {
            "group": "monitoring.coreos.com",
            "scope": "Namespaced",
            "names": {"kind": kind, "plural": f"{kind.lower()}s"},
            "versions": [{"name": "v1", "served": True, "storage": True, "schema": schema}],
        },
    }


def restricted_namespace(cluster, name):
    labels = {f"pod-security.kubernetes.io/{mode}": "restricted" for mode in ("enforce", "warn")}
    items = [
        {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name, "labels": labels}},
        {"apiVersion": "v1", "kind": "ServiceAccount", "metadata": {"name": "default", "namespace": name}},
    ]
    cluster.run("kubectl", "create", "-f", "-", stdin={"apiVersion": "v1", "kind": "List", "items": items})


def installed(cluster, namespace):
    selector = "app.kubernetes.io/name=fleetlens"
    listed = cluster.run("kubectl", "get", KINDS, "-n", namespace, "-l", selector, "-o", "json").stdout
    return {(each["kind"], each["metadata"]["name"]): each for each in json.loads(listed)["items"]}


def pod_of(workload):
    """The pod that a controller would ask for. The security level is enforced on pods alone."""
    template = workload["spec"].get("jobTemplate", workload)["spec"]["template"]
    claims = [claim["metadata"]["name"] for claim in workload["spec"].get("volumeClaimTemplates", [])]
    volumes = [{"name": name, "persistentVolumeClaim": {"claimName": name}} for name in claims]
    return {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {**template["metadata"], "name": workload["metadata"]["name"]},
        "spec": {**template["spec"], "volumes": template["spec"]["volumes"] + volumes},
    }


def settings_of(objects):
    return yaml.safe_load(objects["ConfigMap", "fleetlens"]["data"]["fleetlens.yaml"])


def data_source_of(objects):
    (file,) = objects["Secret", "fleetlens-datasource"]["data"].values()
    return yaml.safe_load(base64.b64decode(file))["datasources"][0]


@pytest.mark.parametrize("name", VALUES)
def test_the_chart_lints_installs_upgrades_and_uninstalls_in_a_restricted_namespace(cluster, name):
    def helm(verb, *arguments):
        command = [verb, "fleetlens", CHART, "-n", name, "--values", "-", *arguments]
        done = cluster.run("helm", *command, stdin=VALUES[name])
        assert "violate" not in done.stderr
        assert f"fleetlens-collector.{name}.svc:4318" in done.stdout
        return installed(cluster, name)

    def admit(pod):
        return cluster.run(
            "kubectl", "create", "-n", name, "--dry-run=server", "-f", "-", stdin=pod, check=False
        )

    cluster.run("helm", "lint", "--strict", CHART, "--values", "-", stdin=VALUES[name])
    restricted_namespace(cluster, name)
    before = helm("install")
    assert before.keys() == cluster.render(VALUES[name]).keys()
    Settings.model_validate(settings_of(before))
    pods = [
        pod_of(each) for (kind, _), each in before.items() if kind in ("StatefulSet", "Deployment", "CronJob")
    ]
    assert len(pods) == {"external": 3, "bundled": 4, "everything": 5}[name]
    for pod in pods:
        assert (done := admit(pod)).returncode == 0, done.stderr
    del pods[0]["spec"]["containers"][0]["securityContext"]
    assert "violates PodSecurity" in admit(pods[0]).stderr

    after = helm("upgrade", "--set", "analytics.replicas=3,image.tag=next,settings.retention.runs=30d")
    assert after["StatefulSet", "fleetlens-analytics"]["spec"]["replicas"] == 3
    assert settings_of(after)["retention"] == {"runs": "30d"}
    secrets = {key: each["data"] for key, each in before.items() if key[0] == "Secret"}
    assert {key: after[key]["data"] for key in secrets} == secrets

    cluster.run("helm", "uninstall", "fleetlens", "-n", name)
    assert set(installed(cluster, name)) == (set() if name == "external" else {("Secret", "fleetlens")})
    again = helm("install")
    assert {key: again[key]["data"] for key in secrets} == secrets


@pytest.mark.parametrize(
    ("values", "named"),
    [
        ({"colector": {"replicas": 3}}, "colector"),
        ({"clickhouse": {"external": {"url": "clickhouse:9000"}}}, "url"),
        ({"settings": {"analytics": {"replicas": 2}}}, "replicas"),
        ({"ingress": {"enabled": True}}, "ingress.host"),
        ({"backup": {"enabled": True}}, "backup.url"),
        ({"auth": {"tokens": [{"name": "admin", "scopes": ["read"]}]}}, "already taken"),
        ({"auth": {"tokens": [{"name": "a", "scopes": ["read"], "where": {"team": ["a"]}}]}}, "team"),
        ({"auth": {"enabled": False, "tokens": [{"name": "a", "scopes": ["read"]}]}}, "auth.enabled"),
        ({**VALUES["everything"], "auth": {"enabled": False, "clientSecret": {"name": "a"}}}, "auth.enabled"),
        ({**VALUES["everything"], "auth": {}}, "auth.clientSecret.name"),
        ({**VALUES["everything"], "ingress": {}}, "public_url"),
    ],
)
def test_bad_values_are_refused_by_name(tools, values, named):
    done = tools.run("helm", "template", CHART, "--values", "-", stdin=values, check=False)
    assert done.returncode != 0
    assert named in done.stderr


def test_the_api_pod_mounts_what_its_named_tokens_and_sign_on_need(tools, tmp_path, open_store):
    objects = tools.render(VALUES["everything"])
    secrets = {"fleetlens": objects["Secret", "fleetlens"]["data"], "openid": {"client-secret": "c2VjcmV0"}}
    pod = objects["Deployment", "fleetlens-api"]["spec"]["template"]["spec"]
    mounts = {each["name"]: each["mountPath"] for each in pod["containers"][0]["volumeMounts"]}
    for volume in pod["volumes"]:
        for source in volume["projected"]["sources"] if "projected" in volume else [volume]:
            secret = source.get("secret", {})
            for item in secret.get("items", []):
                path = Path(f"{tmp_path}{mounts[volume['name']]}", item["path"])
                path.parent.mkdir(parents=True, exist_ok=True)
                data = secrets[secret.get("name") or secret["secretName"]]
                path.write_bytes(base64.b64decode(data[item["key"]]))
    rendered = json.loads(json.dumps(settings_of(objects)).replace('"/etc/', f'"{tmp_path}/etc/'))
    settings, store = open_store(**{name: rendered[name] for name in ("access", "sign_on", "public_url")})

    token = base64.b64decode(secrets["fleetlens"]["search-agents-token"]).decode()
    caller = Access(settings).caller(f"Bearer {token}")
    assert caller == Caller("search-agents", {"ingest", "verdict"}, {"tenant": {"acme"}})
    assert settings.access.tokens[-1].bytes_per_second == 5 * 2**20
    assert "https://fleetlens.example.com/sign-in/start" in api_client(settings, store).get("/sign-in").text
    assert "openid" not in json.dumps(objects["StatefulSet", "fleetlens-collector"])


def test_only_settings_that_cannot_be_reloaded_restart_the_pods(tools):
    def template(**sampling):
        objects = tools.render({"settings": {"sampling": sampling}})
        return objects["StatefulSet", "fleetlens-analytics"]["spec"]["template"]

    assert template() == template(baseline_rate=0.5) != template(settle="1m")


def test_a_collector_waits_for_nothing_at_its_start_and_has_time_to_drain_at_its_end(tools):
    collector = tools.render({"collector": {"drainSeconds": 300}})["StatefulSet", "fleetlens-collector"][
        "spec"
    ]
    pod = collector["template"]["spec"]
    (container,) = pod["containers"]
    assert "initContainers" not in pod
    assert {"name": "FLEETLENS_SPOOL__DRAIN_TIMEOUT", "value": "300s"} in container["env"]
    assert pod["terminationGracePeriodSeconds"] > 300 + container["lifecycle"]["preStop"]["sleep"]["seconds"]
    assert collector["persistentVolumeClaimRetentionPolicy"]["whenScaled"] == "Retain"


def test_an_empty_list_of_peers_admits_nobody(tools):
    objects = tools.render({"networkPolicy": {"enabled": True, "prometheus": []}})
    assert not objects["NetworkPolicy", "fleetlens-analytics"]["spec"]["ingress"]


INGRESS = {"enabled": True, "host": "fleetlens.example.com"}


@pytest.mark.parametrize("limit", [None, "1.5 MB", "200MiB", "1gib", 100_000_000, "3000kB"])
def test_nginx_takes_every_request_that_the_collectors_would(tools, limit):
    limits = {"request_bytes": limit, "in_flight_bytes": "1GiB"} if limit else {}
    objects = tools.render({"ingress": {**INGRESS, "otlp": True}, "settings": {"limits": limits}})
    annotations = objects["Ingress", "fleetlens"]["metadata"].get("annotations", {})
    wanted = Settings.model_validate(settings_of(objects)).limits.request_bytes
    for name in ("nginx.ingress.kubernetes.io/proxy-body-size", "nginx.org/client-max-body-size"):
        assert wanted <= int(annotations.get(name, "1m").removesuffix("m")) * 2**20 <= 1.1 * wanted + 2**20


def test_a_body_limit_of_the_users_own_stays(tools):
    own = {"nginx.ingress.kubernetes.io/proxy-body-size": "0"}
    objects = tools.render({"ingress": {**INGRESS, "otlp": True, "annotations": own}})
    assert own.items() <= objects["Ingress", "fleetlens"]["metadata"]["annotations"].items()


@pytest.mark.parametrize(
    ("ingress", "admitted"),
    [({}, []), (INGRESS, [("api", 8420)]), ({**INGRESS, "otlp": True}, [("api", 8420), ("collector", 4318)])],
)
def test_the_ingress_controller_may_reach_what_the_ingress_leads_to_and_no_more(tools, ingress, admitted):
    objects = tools.render({"ingress": ingress, "networkPolicy": {"enabled": True}})
    assert admitted == sorted(
        (name.removeprefix("fleetlens-"), port["port"])
        for (kind, name), policy in objects.items()
        if kind == "NetworkPolicy"
        for rule in policy["spec"]["ingress"]
        if "ingress-nginx" in json.dumps(rule["from"])
        for port in rule["ports"]
    )


def test_a_list_of_allowed_hosts_gains_the_charts_own_names(tools):
    values = {"auth": {"enabled": False}, "ingress": INGRESS}
    assert "allowed_hosts" not in settings_of(tools.render(values))["access"]
    listed = settings_of(
        tools.render({**values, "settings": {"access": {"allowed_hosts": ["mine.example"]}}})
    )
    own = ["fleetlens-collector.default", "fleetlens-api.default", INGRESS["host"]]
    assert listed["access"]["allowed_hosts"] == ["mine.example", *own]


def test_the_notes_warn_of_a_certificate_that_a_renewal_would_not_reach(cluster):
    def notes(**mount):
        values = {
            "settings": {"access": {"tls": {"cert_file": "/tls/tls.crt", "key_file": "/tls/tls.key"}}},
            "extraVolumes": [{"name": "tls", "secret": {"secretName": "tls"}}],
            "extraVolumeMounts": [{"name": "tls", **mount}],
        }
        done = cluster.run(
            "helm", "install", "notes", CHART, "--dry-run=server", "--values", "-", stdin=values
        )
        return done.stdout.partition("NOTES:")[2]

    assert "subPath" in notes(mountPath="/tls/tls.crt", subPath="tls.crt")
    assert "subPath" not in notes(mountPath="/tls")


def test_the_alert_rules_fire_for_a_missing_replica_and_not_for_a_whole_fleet(tools, tmp_path, promtool):
    rules = tools.render(VALUES["everything"])["PrometheusRule", "fleetlens"]["spec"]
    (tmp_path / "rules.yaml").write_text(yaml.safe_dump(rules))
    missing, stopped = "FleetlensAnalyticsMissing", "FleetlensAnalyticsStopped"
    fired = {
        rule["alert"]: [{"exp_labels": rule["labels"], "exp_annotations": rule["annotations"]}]
        for rule in rules["groups"][0]["rules"]
    }

    def series(pod, slots, leads):
        scope = f'namespace="default",job="fleetlens-analytics",pod="{pod}"'
        yield {"series": f'fleetlens_job_failures_total{{{scope},stage="lease"}}', "values": "0x20"}
        yield {"series": f"fleetlens_slots{{{scope}}}", "values": f"{slots}x20"}
        yield {"series": f"fleetlens_leader{{{scope}}}", "values": f"{leads}x20"}

    cases = [
        {
            "interval": "1m",
            "input_series": [each for pod, held in enumerate(pods) for each in series(pod, *held)],
            "alert_rule_test": [
                {"eval_time": "15m", "alertname": name, "exp_alerts": fired[name] if name in firing else []}
                for name in (missing, stopped)
            ],
        }
        for pods, firing in (
            ([(128, 1), (128, 0)], []),
            ([(256, 1)], [missing]),
            ([(256, 0)], [missing, stopped]),
            ([(128, 1), (0, 0)], [stopped]),
            ([], [missing, stopped]),
        )
    ]
    (tmp_path / "cases.yaml").write_text(json.dumps({"rule_files": ["rules.yaml"], "tests": cases}))
    subprocess.run([promtool, "test", "rules", "cases.yaml"], cwd=tmp_path, check=True)


def test_a_packaged_chart_holds_the_dashboards_unchanged(tools, tmp_path):
    tools.run("helm", "package", CHART, "--destination", tmp_path)
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    objects = tools.render({}, chart=next(tmp_path.glob("fleetlens-*.tgz")))
    labelled = [each for each in objects.values() if "grafana_dashboard" in each["metadata"]["labels"]]
    dashboards = {name: text for each in labelled for name, text in each["data"].items()}
    assert dashboards == {f"fleetlens-{f.name}": f.read_text() for f in (ROOT / "dashboards/json").iterdir()}
    assert labelled[0]["metadata"]["labels"]["app.kubernetes.io/version"] == version


def test_the_data_source_points_at_the_database_in_use(tools):
    objects = tools.render({})
    bundled, external = data_source_of(objects), data_source_of(tools.render(VALUES["external"]))
    password = base64.b64decode(objects["Secret", "fleetlens"]["data"]["grafana-password"]).decode()
    keys = ("host", "port", "secure", "defaultDatabase")
    assert bundled["uid"] == "fleetlens-clickhouse"
    assert bundled["secureJsonData"] == {"password": password}
    assert [bundled["jsonData"][k] for k in keys] == [
        "fleetlens-clickhouse.default.svc",
        8123,
        False,
        "fleetlens",
    ]
    assert [external["jsonData"][k] for k in keys] == ["clickhouse.example.com", 8443, True, "agents"]


def start_engine(directory, users, variables, before=()):
    """Start engine 25.8 with these files in `users.d`. Gives its grants and its variables."""
    (directory / "users.d").mkdir()
    for name, text in users.items():
        (directory / "users.d" / name).write_text(text)
    # chDB itself runs as `default`, which the chart removes, so a later file brings it back.
    default = "<users><default><password/><access_management>1</access_management></default></users>"
    (directory / "users.xml").write_text(f"<clickhouse><profiles><default/></profiles>{default}</clickhouse>")
    (directory / "users.d" / "zz.xml").write_text(f"<clickhouse>{default}</clickhouse>")
    config = ElementTree.parse(CHART / "files" / "clickhouse-server.xml")
    ElementTree.SubElement(config.getroot(), "users_config").text = str(directory / "users.xml")
    config.write(directory / "config.xml")

    script = "import chdb, json, os, sys; print(chdb.connect(sys.argv[1]).query(sys.argv[2], 'TSV'),"
    script += " json.dumps(dict(os.environ)))"
    address = f"{directory / 'engine'}?config-file={directory / 'config.xml'}"
    sql = "SELECT DISTINCT user_name, access_type FROM system.grants"
    environment = {"PATH": os.environ["PATH"], "PYTHONPATH": str(oldest_engine()), **variables}
    command = [*before, sys.executable, "-c", script, address, sql]
    *grants, last = subprocess.check_output(command, env=environment, text=True).splitlines()
    return [tuple(line.split("\t")) for line in grants], json.loads(last)


@pytest.mark.parametrize("started_by", ["chart", "compose"])
def test_the_oldest_engine_loads_the_bundled_users_whatever_their_passwords(tools, tmp_path, started_by):
    # The engine takes the place of the server in the command that starts it.
    if started_by == "chart":
        objects = tools.render({})
        files = objects["ConfigMap", "fleetlens-clickhouse"]["data"]
        pod = objects["StatefulSet", "fleetlens-clickhouse"]["spec"]["template"]["spec"]
        command = pod["containers"][0]["command"]
        before = command[: command.index("clickhouse-server")]
        directories = {each["name"]: each["mountPath"] for each in pod["containers"][0]["volumeMounts"]}
        mounted = {
            f"{directories[volume['name']]}/{item['path']}": files[item["key"]]
            for volume in pod["volumes"]
            for item in volume.get("configMap", {}).get("items", [])
        }
    else:
        before = COMPOSE["clickhouse"].get("entrypoint", [])[:-1]
        mounts = [each.split(":") for each in COMPOSE["clickhouse"]["volumes"] if each[0] == "."]
        mounted = {target: (ROOT / source).read_text() for source, target, _ in mounts}
    (tmp_path / "start.sh").write_text(mounted.get("/etc/fleetlens/start.sh", ""))
    before = [tmp_path / "start.sh" if part in mounted else part for part in before]
    users = {Path(path).name: text for path, text in mounted.items() if "/users.d/" in path}
    passwords = {
        "FLEETLENS_CLICKHOUSE__PASSWORD": "a&b<c ]]> 'é' %s $x\\n",
        "GRAFANA_CLICKHOUSE_PASSWORD": "-n <&amp;",
    }
    grants, variables = start_engine(tmp_path, users, passwords, before)

    hashes = {
        user.tag: variables[digest.get("from_env")]
        for text in users.values()
        for user in ElementTree.fromstring(text).findall("users/*")
        for digest in user.findall("password_sha256_hex")
    }
    expected = [hashlib.sha256(each.encode()).hexdigest() for each in passwords.values()]
    assert [hashes["fleetlens"], hashes["fleetlens_grafana"]] == expected
    assert [right for user, right in grants if user == "fleetlens_grafana"] == ["SELECT"]
    needed = {"SELECT", "INSERT", "CREATE", "ALTER", "CHECK", "BACKUP"}
    assert needed <= {right for user, right in grants if user == "fleetlens"}


def test_a_server_of_ones_own_loads_grafanas_user_with_the_documented_variable(tmp_path):
    users = {"grafana.xml": (ROOT / "dashboards/provisioning/clickhouse/grafana-user.xml").read_text()}
    grants, _ = start_engine(tmp_path, users, {"GRAFANA_CLICKHOUSE_PASSWORD": "plain"})
    assert ("fleetlens_grafana", "SELECT") in grants


def test_without_grafana_the_bundled_server_has_no_user_for_it(tools):
    objects = tools.render({"grafana": {"enabled": False}})
    assert "fleetlens_grafana" not in json.dumps(objects["ConfigMap", "fleetlens-clickhouse"])


def test_backups_can_be_turned_on_by_an_upgrade_that_reuses_earlier_values(tools, tmp_path):
    """`--reuse-values` takes the earlier chart's defaults in place of this one's."""
    chart = shutil.copytree(CHART, tmp_path / "chart")
    defaults = yaml.safe_load((chart / "values.yaml").read_text())
    del defaults["backup"], defaults["networkPolicy"]["ingressController"]
    (chart / "values.yaml").write_text(yaml.safe_dump(defaults))
    backup = {"enabled": True, "schedule": "0 3 * * *", "url": "https://bucket.example.com/fleetlens"}
    assert ("CronJob", "fleetlens-backup") in tools.render(
        {**VALUES["everything"], "backup": backup}, chart=chart
    )


def test_the_files_that_compose_mounts_exist():
    sources = [
        mount.split(":")[0] for each in COMPOSE.values() for mount in each["volumes"] if mount[0] == "."
    ]
    assert sources
    assert [source for source in sources if not Path(ROOT, source).exists()] == []


def test_the_compose_service_refuses_a_host_name_that_is_not_its_own(tmp_path):
    given = {
        name: value for name, value in COMPOSE["fleetlens"]["environment"].items() if "CLICKHOUSE" not in name
    }
    _, *arguments = COMPOSE["fleetlens"]["command"]
    assert arguments == ["--host", "0.0.0.0", "--allow-anonymous"]
    (tmp_path / "fleetlens.yaml").write_text("host: 0.0.0.0\naccess: {allow_anonymous: true}")
    with pytest.MonkeyPatch.context() as patch:
        for name, value in given.items():
            patch.setenv(name, value)
        settings = load_settings(tmp_path / "fleetlens.yaml")
    api = api_client(settings, Store(settings, WallClock()))  # in process, so nothing binds that address
    hosts = ("localhost:8420", "fleetlens:8420", "host.docker.internal:8420", "other.example:8420")
    answered = [api.get("/openapi.json", headers={"Host": host}).is_success for host in hosts]
    assert answered == [True, True, True, False]
