"""Reports what the judges have done and cost."""

from datetime import datetime

from fleetlens_analytics.cohorts.selection import Answer
from fleetlens_analytics.judges.usage import JudgeUsage, judge_usage
from fleetlens_api.services.parameters import day_or_range
from fleetlens_core.clock import to_datetime
from fleetlens_core.settings import Settings
from fleetlens_core.store import Store


class Judges(Answer):
    since: datetime
    until: datetime
    items: list[JudgeUsage]


def list_judges(store: Store, settings: Settings, since: datetime | None, until: datetime | None) -> Judges:
    start, end = day_or_range(since, until, store.now())
    items = judge_usage(store, settings, start, end)
    return Judges(since=to_datetime(start), until=to_datetime(end), items=items)
