"""Batch ids. They are apart from the feeds, so that the receiving process need not import the store."""

import secrets


def new_batch_id(now: int) -> str:
    """Return a unique id that starts with the time, so that recent batches are stored together."""
    return f"{now:016x}{secrets.token_hex(6)}"
