"""The three roles that a process can run.

They are not in `settings`, so that `--help` can list them without that slow import.
"""

from enum import StrEnum


class Role(StrEnum):
    COLLECTOR = "collector"
    ANALYTICS = "analytics"
    API = "api"
