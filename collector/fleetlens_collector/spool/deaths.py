"""Counts the times that the process died while it loaded a spool file.

The count is the size of a file beside the spool file. It is raised before a load and lowered after it,
so only a death leaves it raised. It is not synced, since a power cut is not the batch's fault, and a
failure to keep it never stops a load.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

SUFFIX = ".deaths"


def count_deaths(segment: Path) -> int:
    try:
        return segment.with_suffix(SUFFIX).stat().st_size
    except OSError:
        return 0


@contextmanager
def loading(segment: Path) -> Iterator[None]:
    deaths = count_deaths(segment)
    set_deaths(segment, deaths + 1)
    try:
        yield
    finally:
        set_deaths(segment, deaths)


def set_deaths(segment: Path, deaths: int) -> None:
    path = segment.with_suffix(SUFFIX)
    with suppress(OSError):
        if deaths:
            path.touch(0o600)
            os.truncate(path, deaths)
        else:
            path.unlink()
