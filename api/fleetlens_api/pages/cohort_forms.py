"""What the forms of the Cohorts and Comparison pages share: the metrics, the time range and the filter."""

from datetime import UTC, datetime
from typing import Any

from fastapi import Request

from fleetlens_api.dependencies import store_of
from fleetlens_api.pages.formats import metric_label
from fleetlens_api.pages.parameters import PERIODS, Period
from fleetlens_api.services.cohorts import metric_names
from fleetlens_api.services.parameters import dimension_names
from fleetlens_core.clock import DAY, to_datetime
from fleetlens_core.store.errors import OverLimitError


def form_values(request: Request, period: Period | None, where: list[str] | None) -> dict[str, Any]:
    """Return what `cohort_forms.html` needs. After a mistake, pass None to show what was sent."""
    store, settings, given = store_of(request), request.app.state.settings, request.query_params
    now = store.clock.now()
    since, until = (period.since, period.until) if period else (max(now - DAY, 0), now)
    try:
        metrics = metric_names(store, settings, since, until)
    except OverLimitError:
        if period:
            raise
        metrics = metric_names(store, settings, now, now)
    times = {name: _as_field(given.get(name, "")) for name in ("since", "until")}
    if period and period.fixed:
        times["since"] = _as_field(to_datetime(since).isoformat())
    today = now // DAY * DAY
    return {
        "period": period,
        "period_name": given["period"] if given.get("period") in PERIODS else "",
        "times": times,
        "days": {
            "Today": Period(None, today, now, fixed=False),
            "Yesterday": Period(None, max(today - DAY, 0), today, fixed=True),
        },
        "where": list(filter(None, given.getlist("where"))) if where is None else where,
        "dimensions": {name: name for name in dimension_names(settings)},
        "metrics": {name: metric_label(name) for name in metrics},
    }


def _as_field(text: str) -> dict[str, str]:
    """Return an input's attributes. A date picker would drop text that is not a time, so that stays text."""
    try:
        time = datetime.fromisoformat(text.strip())
        time = time.astimezone(UTC).replace(tzinfo=None) if time.tzinfo else time
    except (ValueError, OverflowError):
        return {"type": "text" if text else "datetime-local", "value": text}
    value = time.isoformat(timespec="seconds" if time.second else "minutes")
    return {"type": "datetime-local", "value": value, "step": "1" if time.second else "60"}
