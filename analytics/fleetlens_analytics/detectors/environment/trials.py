"""Closed runs, as trials of the parts of the environment that they depended on."""

from collections.abc import Sequence
from typing import NamedTuple

import msgspec

from fleetlens_analytics.detectors.environment.blame import DETAILS, Blame, Blow
from fleetlens_core.clock import DAY, HOUR
from fleetlens_core.model import Row
from fleetlens_core.store import Store

NODE, TOOL, PROVIDER, AGENT = "node", "tool", "provider", "agent"

_RESTORED_PER_AGENT = 2000
_MOST_RESTORED = 50_000


class Suspect(NamedTuple):
    """A node, a tool or a provider. An agent stands for whatever else its runs depend on."""

    kind: str
    name: str


class Trial(Row, kw_only=True, gc=False):
    json_fields = ("blame",)

    trace_id: str
    agent: str
    node: str = ""
    session_id: str = ""
    at: int
    """The run's end."""
    blame: Blame = msgspec.field(default_factory=Blame)
    shown: dict[str, str] = {}
    """The run's dimensions, if the environment failed it."""

    def outcomes(self) -> dict[Suspect, bool]:
        """Whether each of the run's suspects may have failed it."""
        blow = self.blame.blow
        found = {Suspect(NODE, self.node): blow is not None} if self.node else {}
        for tool in self.blame.tools:
            found[Suspect(TOOL, tool)] = False
        for provider in self.blame.providers:
            found[Suspect(PROVIDER, provider)] = False
        if blow and (blamed := dependency(blow)):
            found[blamed] = True
        found[Suspect(AGENT, self.agent)] = blow is not None
        return found


def dependency(blow: Blow) -> Suspect | None:
    if blow.tool:
        return Suspect(TOOL, blow.tool)
    return Suspect(PROVIDER, blow.provider) if blow.provider else None


# Nothing ends after it has arrived, whatever its sender's clock says.
_CLOSED = f"""
    SELECT trace_id, agent, dimensions['node'] AS node, session_id, least(ended_at, last_seen) AS at,
        JSONExtractRaw(details, '{DETAILS}') AS blame,
        mapFilter((k, v) -> JSONHas(blame, 'blow'), dimensions) AS shown
    FROM {{table}} WHERE is_run AND state != 'open'
"""
_CURRENT = "ORDER BY version DESC LIMIT 1 BY trace_id"


def in_batches(store: Store, batch_ids: Sequence[str]) -> list[Trial]:
    closed = _CLOSED.format(table="summaries")
    clauses = f"FROM ({closed} AND batch_id IN {{ids:Array(String)}} {_CURRENT}) ORDER BY at, trace_id"
    return store.select(Trial, clauses, {"ids": list(batch_ids)})


def closed_before(store: Store, instant: int) -> list[Trial]:
    """Each agent's latest, from the last day in which any arrived."""
    newest = store.scalar("SELECT max(hour) FROM summaries")
    return store.select(
        Trial,
        f"FROM ({_CLOSED.format(table='runs')} AND hour >= {{hour:UInt32}}"
        " AND first_closed <= {instant:Int64}"
        f" ORDER BY at DESC LIMIT {_RESTORED_PER_AGENT} BY agent LIMIT {_MOST_RESTORED})"
        " ORDER BY at, trace_id",
        {"hour": max(newest - DAY // HOUR, 0), "instant": instant},
    )
