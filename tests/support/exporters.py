"""OpenTelemetry's Java and Node exporters, installed into .peers when they are first needed."""

import hashlib
import shutil
import subprocess
from pathlib import Path

_SOURCE = Path(__file__).parents[1] / "system" / "exporters"
_PEERS = Path(__file__).parents[2] / ".peers"


def _run(command, directory=None):
    if not shutil.which(command[0]):
        raise RuntimeError(f"This test needs `{command[0]}` on the PATH.")
    done = subprocess.run(list(map(str, command)), cwd=directory, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def _installed(manifest, command):
    digest = hashlib.sha256(manifest.read_bytes()).hexdigest()
    directory = _PEERS / f"{manifest.parent.name}-{command[0]}-{digest[:12]}"
    if not (directory / "installed").exists():
        directory.mkdir(parents=True, exist_ok=True)
        shutil.copy(manifest, directory)
        _run(command, directory)
        (directory / "installed").touch()
    return directory


def with_node_modules(script):
    """Gives a copy of the script, in a folder that has the packages of the `package.json` beside it."""
    install = ["npm", "install", "--ignore-scripts", "--no-audit", "--no-fund", "--no-update-notifier"]
    return shutil.copy(script, _installed(script.with_name("package.json"), install))


def send_from_java(sender, protocol, endpoint, compression, runs):
    """Gives the ids of the traces that were exported. `sender` is `jdk` or `okhttp`."""
    copy = ["mvn", "--batch-mode", "--quiet", "dependency:copy-dependencies", "-DoutputDirectory=jars"]
    jars = (_installed(_SOURCE / "pom.xml", copy) / "jars").glob("*.jar")
    # The exporter uses the sender that it finds on the class path.
    path = ":".join(str(jar) for jar in jars if "-sender-" not in jar.name or sender in jar.name)
    return _run(["java", "-cp", path, _SOURCE / "Send.java", protocol, endpoint, compression, runs]).split()


def send_from_node(protocol, endpoint, compression, runs):
    """Gives the ids of the traces that were exported. `protocol` ends the name of the exporter's package."""
    script = with_node_modules(_SOURCE / "send.mjs")
    return _run(["node", script, protocol, endpoint, compression, runs]).split()
