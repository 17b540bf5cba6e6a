"""Helm, and a real kube-apiserver and etcd on loopback. There is no kubelet, so no pod runs."""

import json
import os
import secrets
import shutil
import subprocess
from contextlib import ExitStack, contextmanager
from pathlib import Path

import trustme
import yaml

from testkit.clickhouse import PEERS
from testkit.otelcol import free_ports
from testkit.server import eventually

CHART = Path(__file__).parents[2] / "helm" / "fleetlens"
_PREFIX = PEERS / "kubernetes"
_PACKAGES = ["kubernetes-server", "kubernetes-client", "etcd", "kubernetes-helm"]


def program(name):
    if not (_PREFIX / "bin" / name).exists():
        if not shutil.which("micromamba"):
            raise RuntimeError("Helm and Kubernetes are installed with micromamba; put it on the PATH.")
        subprocess.run(
            ["micromamba", "create", "-qy", "-p", _PREFIX, "-c", "conda-forge", *_PACKAGES], check=True
        )
    return _PREFIX / "bin" / name


class Tools:
    """`helm` and `kubectl`, which know only the kubeconfig in `directory` and never the user's own."""

    def __init__(self, directory):
        self.kubeconfig = directory / "kubeconfig"
        inherited = {k: v for k, v in os.environ.items() if not k.startswith(("HELM_", "KUBE", "XDG_"))}
        self._environment = {**inherited, "HOME": str(directory), "KUBECONFIG": str(self.kubeconfig)}

    def run(self, name, *arguments, stdin=None, check=True):
        # With no kubeconfig both tools try localhost:8080, which is not ours.
        assert self.kubeconfig.exists() or arguments[0] in ("template", "lint", "package")
        command = [program(name), *map(str, arguments)]
        text = None if stdin is None else json.dumps(stdin)
        done = subprocess.run(command, input=text, capture_output=True, text=True, env=self._environment)
        assert not check or done.returncode == 0, done.stdout + done.stderr
        return done

    def render(self, values, release="fleetlens", chart=CHART):
        """The chart's objects by kind and name."""
        text = self.run("helm", "template", release, chart, "--values", "-", stdin=values).stdout
        return {(each["kind"], each["metadata"]["name"]): each for each in yaml.safe_load_all(text) if each}


@contextmanager
def control_plane(directory):
    tools, token = Tools(directory), secrets.token_hex(16)
    client, peer, api = free_ports(3)
    authority = trustme.CA()
    certificate = authority.issue_cert("127.0.0.1")
    authority.cert_pem.write_to_path(directory / "ca.pem")
    certificate.cert_chain_pems[0].write_to_path(directory / "cert.pem")
    certificate.private_key_pem.write_to_path(directory / "key.pem")
    (directory / "tokens.csv").write_text(f"{token},admin,admin,system:masters\n")
    cluster = {"server": f"https://127.0.0.1:{api}", "certificate-authority": str(directory / "ca.pem")}
    kubeconfig = {
        "clusters": [{"name": "test", "cluster": cluster}],
        "users": [{"name": "test", "user": {"token": token}}],
        "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
        "current-context": "test",
    }
    tools.kubeconfig.touch(0o600)
    tools.kubeconfig.write_text(json.dumps(kubeconfig))
    flags = {
        "etcd": {
            "data-dir": "etcd-data",
            "listen-client-urls": f"http://127.0.0.1:{client}",
            "advertise-client-urls": f"http://127.0.0.1:{client}",
            "listen-peer-urls": f"http://127.0.0.1:{peer}",
            "initial-advertise-peer-urls": f"http://127.0.0.1:{peer}",
            "initial-cluster": f"default=http://127.0.0.1:{peer}",
        },
        "kube-apiserver": {
            "etcd-servers": f"http://127.0.0.1:{client}",
            "bind-address": "127.0.0.1",
            "advertise-address": "127.0.0.1",
            "endpoint-reconciler-type": "none",
            "secure-port": api,
            "tls-cert-file": "cert.pem",
            "tls-private-key-file": "key.pem",
            "token-auth-file": "tokens.csv",
            "authorization-mode": "RBAC",
            "service-account-issuer": "fleetlens-test",
            "service-account-key-file": "key.pem",
            "service-account-signing-key-file": "key.pem",
            "service-cluster-ip-range": "10.96.0.0/24",
        },
    }
    with ExitStack() as stack:
        processes = []
        for name, values in flags.items():
            log = stack.enter_context((directory / f"{name}.log").open("w"))
            command = [program(name), *(f"--{flag}={value}" for flag, value in values.items())]
            processes.append(
                stack.enter_context(subprocess.Popen(command, cwd=directory, stdout=log, stderr=log))
            )
            stack.callback(processes[-1].kill)

        def ready():
            assert all(each.poll() is None for each in processes), f"see the logs in {directory}"
            return tools.run("kubectl", "get", "--raw", "/readyz", check=False).returncode == 0

        eventually(ready, seconds=180, every=1)
        yield tools
