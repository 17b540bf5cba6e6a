"""Reports what the judges have done and cost."""

from datetime import datetime

from fleetlens_analytics.cohorts.selection import Answer
from fleetlens_analytics.judges.usage import JudgeUsage, judge_usage
from fleetlens_api.services.parameters import time_range
from fleetlens_core.clock import DAY, to_datetime
from fleetlens_core.settings import Settings
from fleetlens_core.store import Store


class Judges(Answer):
    since: datetime
    until: datetime
    items: list[JudgeUsage]


def list_judges(store: Store, settings: Settings, since: datetime | None, until: datetime | None) -> Judges:
    start, end = time_range(since, until)
    end = end if until else max(store.now(), start)
    start = start if since else max(end - DAY, 0)
    items = judge_usage(store, settings, start, end)
    return Judges(since=to_datetime(start), until=to_datetime(end), items=items)
