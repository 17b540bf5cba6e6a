"""What a release has written to users' disks. `python -m scripts.record_release` makes the records."""

import json
import re

import msgspec
import pytest

from fleetlens_collector.record import Record, Signal
from fleetlens_collector.spool import segment
from fleetlens_core.model.score import Source
from scripts.record_release import RELEASED, SPOOLED, fingerprints
from tests.support import released
from tests.support.truth import differences

RECORDED = (RELEASED / "migrations.txt").read_text().splitlines()

MARKER = "e21692bd4c060ce6"
VERSION_1 = bytes.fromhex(
    f"464c53504f4f4c 01 {MARKER}"
    # marker, checksum, signal, source, items, received_at, the two lengths, and the bytes
    f"{MARKER} 399e230d33eadb42 00 00 03000000 0201000000000000 05000000 00000000 7370616e73"
    f"{MARKER} 0e5a57cb17b7b22b 01 01 01000000 0301000000000000 00000000 04000000 726f7773"
)
RECORDS = [
    Record(signal=Signal.TRACES, payload=b"spans", items=3, received_at=258),
    Record(signal=Signal.LOGS, source=Source.GRADER, payload=b"", items=1, received_at=259, derived=b"rows"),
]


@pytest.mark.parametrize("version", sorted({int(line.split()[0]) for line in RECORDED}))
def test_a_released_migration_runs_the_statements_that_it_always_has(version):
    recorded = [line for line in RECORDED if line.startswith(f"{version} ")]
    assert fingerprints(version) == recorded, "stores that applied it would never get this: add a migration"


def test_a_spool_file_of_version_1_is_read():
    assert segment.decode(VERSION_1) == segment.Contents(RECORDS, damaged=False)


def test_a_spool_file_that_says_version_1_has_that_layout():
    encoder = segment.Encoder()
    written = encoder.header + encoder.encode(RECORDS)
    assert written.replace(encoder.header[-8:], bytes.fromhex(MARKER)) == VERSION_1


def test_rows_that_a_release_spooled_without_content_load_with_their_true_counts(fleet):
    records = segment.decode((RELEASED / "stripped.spool").read_bytes()).records
    assert all(record.derived and not record.payload for record in records)
    fleet.simulation.load(records)
    fleet.finish()

    assert differences([SPOOLED], [msgspec.structs.asdict(run) for run in fleet.runs()]) == {}


def as_recorded(value, recorded, kinds):
    """`value` without what a later release may add: fields, and items of a kind that is not in `kinds`."""
    if isinstance(value, dict) and isinstance(recorded, dict):
        return {key: as_recorded(value[key], recorded[key], kinds) for key in recorded if key in value}
    if isinstance(value, list) and isinstance(recorded, list):
        value = [item for item in value if not (isinstance(item, dict) and is_new(item.get("kind"), kinds))]
        if len(value) == len(recorded):
            return [as_recorded(*pair, kinds) for pair in zip(value, recorded, strict=True)]
    return value


def is_new(kind, kinds):
    return isinstance(kind, str) and kind not in kinds


@pytest.mark.system
@pytest.mark.parametrize("name", sorted(path.parent.name for path in RELEASED.glob(f"*/{released.RECORD}")))
def test_a_data_directory_that_a_release_wrote_opens_whole_and_its_work_goes_on(name):
    record = released.read_record(RELEASED / name)
    today = released.in_new_process(released.reopen, RELEASED / name, record["now"], list(record["answers"]))

    kinds = set(re.findall(r'"kind": "(\w+)"', json.dumps(record["answers"])))
    for path, answer in record["answers"].items():
        assert as_recorded(today["answers"][path], answer, kinds) == answer, path
    # The page that was waiting, and one for the loops in the spool.
    assert today["outcome"]["pages"] == [["invoice", "incident.opened"], ["stock", "incident.opened"]]
    assert today["outcome"]["left_in_spool"] == []
    for fact, expected in record["outcome"].items():
        assert as_recorded(today["outcome"][fact], expected, kinds) == expected, fact
