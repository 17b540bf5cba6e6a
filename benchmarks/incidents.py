"""Counts the demo's incidents for each planted cause: `python -m benchmarks.incidents --seeds 1 2 3`.

It exits with 1 unless, for every seed, each cause has exactly one incident and there is no other.
Every incident that the API lists is counted, whatever its severity, and even if it has ended.
"""

import argparse
import sys
import tempfile
from collections import Counter
from collections.abc import Mapping
from contextlib import closing

from fleetlens.demo.world import Cause
from fleetlens.replay.simulation import Simulation
from fleetlens_analytics.incidents.reads import incident_findings, list_incidents
from fleetlens_core.clock import SECOND, SimulatedClock
from fleetlens_core.model.incident import Incident
from fleetlens_core.model.notification import Notification
from fleetlens_core.queries.incidents import IncidentFilter
from fleetlens_core.settings import Settings
from fleetlens_core.store import Store
from fleetlens_core.store.migrations import migrate
from testkit.demo import send_history
from testkit.traces import START

# The notifier does not run, so notifications are only queued.
ALERTS = {"destinations": [{"type": "webhook", "url": "http://127.0.0.1/unsent"}]}
LIMIT = 10_000


def planted_cause(store: Store, incident: Incident, planted: Mapping[Cause, set[str]]) -> Cause | None:
    """Return the cause that harmed most of the runs that the findings cite, if it harmed over half."""
    findings, _ = incident_findings(store, incident.id, limit=LIMIT)
    runs = {run for each in findings for run in ([each.trace_id] if each.trace_id else each.examples)}
    cause = max(planted, key=lambda each: len(planted[each] & runs))
    return cause if 2 * len(planted[cause] & runs) > len(runs) else None


def play(directory: str, seed: int, step: int) -> bool:
    """Print the incidents of one seed, and return True if they match the causes."""
    settings = Settings.model_validate(
        {"data_dir": directory, "clickhouse": {"database": "demo"}, "alerts": ALERTS}
    )
    with closing(Store(settings, SimulatedClock(START))) as store:
        migrate(store, settings)
        planted = send_history(settings, store, Simulation(settings, store), seed, step)
        sent = store.select(Notification, "FROM notifications FINAL ORDER BY created_at, sequence")
        counts: Counter[Cause | None] = Counter()
        for view in reversed(list_incidents(store, IncidentFilter(), limit=LIMIT)):
            incident = view.incident
            counts[cause := planted_cause(store, incident, planted)] += 1
            alerts = ", ".join(each.event for each in sent if each.incident_id == incident.id) or "no alert"
            state = f"{incident.severity}, {incident.resolution or 'open'}; {alerts}"
            print(f"  {cause.name.lower() if cause else 'not planted':13}{incident.title} [{state}]")
        store.command("DROP DATABASE demo SYNC")
    row = ", ".join(f"{cause.name.lower()} {counts[cause]}" for cause in Cause)
    print(f"seed {seed}: {row}, not planted {counts[None]}", flush=True)
    return counts == Counter(Cause)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=range(1, 11))
    parser.add_argument("--step", type=int, default=300, help="seconds per batch in the last half hour")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        passed = [play(directory, seed, arguments.step * SECOND) for seed in arguments.seeds]
    print(f"One incident for each cause, and no other, in {sum(passed)} of {len(passed)} seeds.")
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())
