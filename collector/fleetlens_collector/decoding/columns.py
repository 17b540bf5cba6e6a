"""A batch of spans on its way to `hot_spans`."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self

import msgspec
import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from fleetlens_collector.decoding.attributes import Attributes
from fleetlens_core.model.span import Origin


@dataclass(frozen=True)
class Part:
    """Spans, events, links, resources, scopes or schema URLs: flat columns, and each row's attributes."""

    columns: dict[str, pa.Array]
    attributes: Attributes


@dataclass(frozen=True)
class SpanColumns:
    """Flat, with what spans share held once, so that it is redacted once and cut before it is repeated."""

    spans: Part
    events: Part
    links: Part
    resources: Part
    scopes: Part
    schema_urls: Part
    event_offsets: NDArray[np.int32]
    link_offsets: NDArray[np.int32]
    resource_of_span: pa.Array
    scope_of_span: pa.Array
    resource_url_of_span: pa.Array
    scope_url_of_span: pa.Array

    @property
    def parts(self) -> tuple[Part, ...]:
        return self.spans, self.events, self.links, self.resources, self.scopes, self.schema_urls

    def map(self, change: Callable[[Part], Part]) -> Self:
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
        """The columns of `hot_spans`, but `batch_id`."""
        columns = dict(self.spans.columns)
        columns.update((f"span_{name}", each) for name, each in self.spans.attributes.lists().items())
        for prefix, part, offsets in (
            ("event", self.events, pa.array(self.event_offsets)),
            ("link", self.links, pa.array(self.link_offsets)),
        ):
            for name, each in {**part.columns, **part.attributes.lists()}.items():
                columns[f"{prefix}_{name}"] = pa.ListArray.from_arrays(offsets, each)
        columns["resource"] = pa.DictionaryArray.from_arrays(self.resource_of_span, _json(self.resources))
        columns["scope"] = pa.DictionaryArray.from_arrays(self.scope_of_span, _json(self.scopes))
        columns["resource_schema_url"] = self.schema_urls.columns["url"].take(self.resource_url_of_span)
        columns["scope_schema_url"] = self.schema_urls.columns["url"].take(self.scope_url_of_span)
        return pa.table(columns)


def _json(part: Part) -> pa.Array:
    rows = pa.table({**part.columns, **part.attributes.lists()}).to_pylist()
    origins = msgspec.convert(rows, list[Origin])
    return pa.array([msgspec.json.encode(origin) for origin in origins], pa.string())
