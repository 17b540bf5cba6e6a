"""The two forms of a decoded batch: `SpanFrames` for normalising, and `SpanColumns` for storing."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self

import msgspec
import numpy as np
import polars as pl
import pyarrow as pa
from numpy.typing import NDArray

from fleetlens_collector.decoding.attributes import Attributes
from fleetlens_core.model.span import Origin


@dataclass(frozen=True)
class SpanFrames:
    """A batch of spans as Polars frames. Attributes and events are in the order in which they were sent.

    Attribute values are text: numbers as decimals, booleans as `true` or `false`, bytes as base64, and arrays
    and maps as plain JSON. An attribute without a value is null. Ids are lower-case hex, or "" if absent.
    """

    spans: pl.DataFrame
    """One row for each span. `row` is the span's index, and `resource` is an index into `resources`."""
    attributes: pl.DataFrame
    """Has the columns `row` (the span's index), `key` and `value`."""
    events: pl.DataFrame
    """Has the columns `event` (the event's index), `row`, `name` and `time`."""
    event_attributes: pl.DataFrame
    """Has the columns `event`, `key` and `value`."""
    resources: list[dict[str, str]]


@dataclass(frozen=True)
class RowGroup:
    """All the batch's rows of one type, such as its spans, events or resources, with their attributes."""

    columns: dict[str, pa.Array]
    attributes: Attributes


@dataclass(frozen=True)
class SpanColumns:
    """A batch of spans as Arrow columns, with every field that is stored.

    Resources, scopes and schema URLs are held once, however many spans share them. So each is redacted only
    once, and an oversized one is truncated before it is copied to every span.
    """

    spans: RowGroup
    events: RowGroup
    links: RowGroup
    resources: RowGroup
    scopes: RowGroup
    schema_urls: RowGroup
    event_offsets: NDArray[np.int32]
    link_offsets: NDArray[np.int32]
    resource_of_span: pa.Array
    scope_of_span: pa.Array
    resource_url_of_span: pa.Array
    scope_url_of_span: pa.Array

    @property
    def groups(self) -> tuple[RowGroup, ...]:
        return self.spans, self.events, self.links, self.resources, self.scopes, self.schema_urls

    def map(self, change: Callable[[RowGroup], RowGroup]) -> Self:
        return replace(
            self,
            spans=change(self.spans),
            events=change(self.events),
            links=change(self.links),
            resources=change(self.resources),
            scopes=change(self.scopes),
            schema_urls=change(self.schema_urls),
        )

    def table(self) -> pa.Table:
        """Return one row for each span, with all the stored columns except `batch_id`."""
        columns = dict(self.spans.columns)
        columns.update((f"span_{name}", each) for name, each in self.spans.attributes.lists().items())
        for prefix, group, offsets in (
            ("event", self.events, pa.array(self.event_offsets)),
            ("link", self.links, pa.array(self.link_offsets)),
        ):
            for name, each in {**group.columns, **group.attributes.lists()}.items():
                columns[f"{prefix}_{name}"] = pa.ListArray.from_arrays(offsets, each)
        columns["resource"] = pa.DictionaryArray.from_arrays(
            self.resource_of_span, _origin_json(self.resources)
        )
        columns["scope"] = pa.DictionaryArray.from_arrays(self.scope_of_span, _origin_json(self.scopes))
        columns["resource_schema_url"] = self.schema_urls.columns["url"].take(self.resource_url_of_span)
        columns["scope_schema_url"] = self.schema_urls.columns["url"].take(self.scope_url_of_span)
        return pa.table(columns)


def _origin_json(group: RowGroup) -> pa.Array:
    rows = pa.table({**group.columns, **group.attributes.lists()}).to_pylist()
    origins = msgspec.convert(rows, list[Origin])
    return pa.array([msgspec.json.encode(origin) for origin in origins], pa.string())
