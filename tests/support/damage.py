"""Damages the files of the embedded engine, as a failing disk would."""

from pathlib import Path


def flip_bits(part):
    """One bit in every compressed block's worth of the data, so that any read of the part meets one."""
    for path in part.glob("*.bin"):
        data = bytearray(path.read_bytes())
        at = 0
        while at + 25 < len(data):  # a block is a 16-byte checksum, a 9-byte header with its size, and data
            data[at + 25] ^= 1
            at += 16 + int.from_bytes(data[at + 17 : at + 21], "little")
        path.write_bytes(data)


def empty(part):
    for path in part.iterdir():
        path.write_bytes(b"")


def parts_of(store, table):
    """Oldest first."""
    sql = (
        "SELECT path FROM system.parts WHERE database = currentDatabase() AND table = {table:String}"
        " AND active AND rows > 0 ORDER BY max_block_number"
    )
    return [Path(path) for (path,) in store.rows(sql, {"table": table})]


def damage(store, table, how, which=slice(None)):
    """The table is closed meanwhile, and opened again as it would be at a start."""
    parts = parts_of(store, table)[which]
    assert parts
    store.command(f"DETACH TABLE {table} SYNC")
    for part in parts:
        how(part)
    store.command(f"ATTACH TABLE {table}")
