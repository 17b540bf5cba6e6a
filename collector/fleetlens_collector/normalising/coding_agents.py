"""Keeps a coding agent's attribute names, which are plain words like `model`, to that agent's own spans.

The agent's attributes get a second name, `<agent> <attribute>`, and its convention reads only those.
"""

from dataclasses import replace

import polars as pl

from fleetlens_collector.decoding.columns import SpanFrames
from fleetlens_core.conventions.convention import SPAN_NAME, Attribute, Convention
from fleetlens_core.conventions.events import EVENT_NAME
from fleetlens_core.conventions.registry import CODING_AGENTS

_AGENTS = CODING_AGENTS.items()
_SPAN_EVENTS = [f"{name} {event}" for name, agent in _AGENTS for event in agent.span_events]
_IGNORED = [f"{name} {key}" for name, agent in _AGENTS for key in agent.ignored_attributes]
_SCOPE_AND_NAME = pl.concat_str("scope_name", "name", separator="\n")
_SENDER = pl.coalesce(
    pl.when(_SCOPE_AND_NAME.str.contains(agent.pattern.pattern)).then(pl.lit(name)) for name, agent in _AGENTS
)


def with_own_names(convention: Convention) -> Convention:
    """Return a coding agent's convention with its second names, and any other convention unchanged."""

    def own(attribute: Attribute) -> Attribute:
        if isinstance(attribute, str):
            return f"{convention.name} {attribute}"
        return replace(attribute, key=f"{convention.name} {attribute.key}")

    if not convention.coding_agent:
        return convention
    return replace(
        convention,
        kinds={f"{convention.name} {key}": kinds for key, kinds in convention.kinds.items()},
        facts={fact: tuple(map(own, attributes)) for fact, attributes in convention.facts.items()},
    )


def find_coding_agents(frames: SpanFrames) -> SpanFrames:
    """Add the column `coding_agent` to the spans, and the second names to those spans' attributes."""
    spans = frames.spans.with_columns(coding_agent=_SENDER)
    if spans["coding_agent"].null_count() == spans.height:
        return replace(frames, spans=spans)
    theirs = spans.select("row", "name", "coding_agent").drop_nulls()
    sent = frames.attributes.select("row", "key", "value")
    names = theirs.select("row", key=pl.lit(SPAN_NAME), value="name")
    senders = theirs.drop("name")
    attributes = pl.concat([sent, names, _from_span_events(frames, senders)]).join(
        senders, on="row", how="left", maintain_order="left"
    )
    second_name = _own(pl.col("key"))
    attributes = attributes.filter(~second_name.is_in(_IGNORED).fill_null(False))
    renamed = attributes.drop_nulls("coding_agent").with_columns(key=second_name)
    return replace(frames, spans=spans, attributes=pl.concat([attributes, renamed]).drop("coding_agent"))


def _from_span_events(frames: SpanFrames, senders: pl.DataFrame) -> pl.DataFrame:
    pairs = frames.event_attributes.select("event", "key", "value")
    stated_names = pairs.filter(pl.col("key") == EVENT_NAME).select("event", "value").unique("event")
    events = frames.events.join(senders, on="row").join(stated_names, on="event", how="left")
    wanted = events.filter(_own(pl.coalesce("value", "name")).is_in(_SPAN_EVENTS)).select("event", "row")
    return pairs.join(wanted, on="event", maintain_order="left").select("row", "key", "value")


def _own(name: pl.Expr) -> pl.Expr:
    return pl.concat_str("coding_agent", name, separator=" ")
