"""What has become of one trace."""

from dataclasses import dataclass

from fleetlens_api.errors import ApiError, Code
from fleetlens_core.model.note import ERASED
from fleetlens_core.model.run import Run
from fleetlens_core.model.verdict import Verdict
from fleetlens_core.queries import lookup
from fleetlens_core.settings import Settings
from fleetlens_core.store import Store


@dataclass(frozen=True)
class Standing:
    summary: Run | None
    verdict: Verdict | None

    @property
    def dropped_for_good(self) -> bool:
        return self.verdict is not None and self.verdict.final and not self.verdict.kept


def standing(store: Store, settings: Settings, trace_id: str) -> Standing:
    """An erased trace is refused here, so that late spans never show before they are deleted too."""
    limits = settings.queries.limits()
    if store.scalar(
        "SELECT count() FROM notes WHERE trace_id = {id:String} AND kind = {kind:String}",
        {"id": trace_id, "kind": ERASED},
        limits,
    ):
        raise ApiError(Code.NOT_FOUND, f"Trace {trace_id} was erased.")
    key = lookup.first_seen(store, [trace_id], limits)
    return Standing(
        lookup.summaries(store, key, limits).get(trace_id), lookup.verdicts(store, key, limits).get(trace_id)
    )
