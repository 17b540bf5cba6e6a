"""OpenTelemetry's Java and Node exporters, installed into .peers when they are first needed."""

import hashlib
import shutil
import subprocess
from pathlib import Path

_SOURCE = Path(__file__).parents[1] / "system" / "exporters"
_PEERS = Path(__file__).parents[2] / ".peers"


def _run(command, directory=None):
    if not shutil.which(command[0]):
        raise RuntimeError(f"The exporter tests need `{command[0]}` on the PATH.")
    done = subprocess.run(list(map(str, command)), cwd=directory, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def _installed(manifest, command):
    digest = hashlib.sha256((_SOURCE / manifest).read_bytes()).hexdigest()
    directory = _PEERS / f"exporters-{command[0]}-{digest[:12]}"
    if not (directory / "installed").exists():
        directory.mkdir(parents=True, exist_ok=True)
        shutil.copy(_SOURCE / manifest, directory)
        _run(command, directory)
        (directory / "installed").touch()
    return directory


def send_from_java(sender, protocol, endpoint, compression, runs):
    """Gives the ids of the traces that were exported. `sender` is `jdk` or `okhttp`."""
    copy = ["mvn", "--batch-mode", "--quiet", "dependency:copy-dependencies", "-DoutputDirectory=jars"]
    jars = (_installed("pom.xml", copy) / "jars").glob("*.jar")
    # The exporter uses the sender that it finds on the class path.
    path = ":".join(str(jar) for jar in jars if "-sender-" not in jar.name or sender in jar.name)
    return _run(["java", "-cp", path, _SOURCE / "Send.java", protocol, endpoint, compression, runs]).split()


def send_from_node(protocol, endpoint, compression, runs):
    """Gives the ids of the traces that were exported. `protocol` ends the name of the exporter's package."""
    install = ["npm", "install", "--ignore-scripts", "--no-audit", "--no-fund", "--no-update-notifier"]
    script = shutil.copy(_SOURCE / "send.mjs", _installed("package.json", install))
    return _run(["node", script, protocol, endpoint, compression, runs]).split()
