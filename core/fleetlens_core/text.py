"""Formatting that the alerts, the pages and the command share."""


def plural(count: int, noun: str) -> str:
    """Return text such as "1 run" or "1,200 runs"."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
