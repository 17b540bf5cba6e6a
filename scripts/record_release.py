"""Records the stored formats in tests/samples/released, which later versions are tested against.

Run `python -m scripts.record_release NAME` when a release is made, but never to fix a failing test:
users' stores still hold the old format.
"""

import hashlib
import subprocess
import sys
from pathlib import Path

from fleetlens.replay.files import read_paths
from fleetlens_collector.loader import Loader
from fleetlens_collector.record import Record
from fleetlens_collector.spool import segment
from fleetlens_core.clock import WallClock
from fleetlens_core.settings import Settings
from fleetlens_core.store import Store
from fleetlens_core.store.migrations import migrations
from fleetlens_core.store.migrations.schema import Change, Table, Target, View, statements

SAMPLES = Path(__file__).parents[1] / "tests" / "samples"
RELEASED = SAMPLES / "released"
SPOOLED = SAMPLES / "frameworks" / "strands" / "healthy"

_TARGETS = (
    Target(database="fleetlens", synced=True),
    Target(database="fleetlens", synced=True, cluster="main", first_slots=2),
)


def fingerprints(version: int) -> list[str]:
    """Return one line for each change in a migration, in order: the version, the name and a hash."""
    return [f"{version} {_name(change)} {_fingerprint(change)}" for change in migrations().get(version, ())]


def _name(change: Change) -> str:
    return change.name if isinstance(change, Table | View) else change.table


def _fingerprint(change: Change) -> str:
    parts = [each for target in _TARGETS for each in statements(change, target)]
    if isinstance(change, Table):
        parts.append(f"{change.retention} {change.expires_from}")
    return hashlib.sha256(" ".join(";".join(parts).split()).encode()).hexdigest()[:16]


def _stripped_spool() -> bytes:
    """Return a spool file with no content. It holds table rows, so its format depends on the columns too."""
    settings, clock = Settings.model_validate({"redaction": {"store_content": False}}), WallClock()
    requests = read_paths(sorted(SPOOLED.glob("*.pb")), settings.limits, warn=print, progress=lambda *_: None)
    records = [
        Record(signal=signal, payload=parsed.payload, items=parsed.items, received_at=clock.now())
        for signal, parsed in requests
    ]
    encoder = segment.Encoder()
    return encoder.header + encoder.encode(Loader(settings, Store(settings, clock)).prepare(records))


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit("Give the release's name, such as its version.")
    recorder = [sys.executable, "-m", "tests.support.record_data_dir", str(RELEASED / sys.argv[1])]
    subprocess.run(recorder, cwd=SAMPLES.parents[1], check=True)
    lines = [line for version in migrations() for line in fingerprints(version)]
    (RELEASED / "migrations.txt").write_text("\n".join(lines) + "\n")
    (RELEASED / "stripped.spool").write_bytes(_stripped_spool())
