"""The three roles. They are apart from the settings so that `--help` can list them without a slow import."""

from enum import StrEnum


class Role(StrEnum):
    COLLECTOR = "collector"
    ANALYTICS = "analytics"
    API = "api"
