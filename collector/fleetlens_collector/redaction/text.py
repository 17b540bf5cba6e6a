"""Redacting and cutting columns of text. A column that needs no change is scanned and never copied."""

from collections.abc import Callable, Sequence

import polars as pl
import pyarrow as pa
import pyarrow.compute as pc

from fleetlens_collector.redaction.rules import any_built_in, rules_for, without_cards
from fleetlens_core.settings.redaction import RedactionSettings


class Scrubber:
    def __init__(self, settings: RedactionSettings) -> None:
        self._rules = rules_for(settings)
        finders = [
            pl.col("text").str.contains(each) for each in (*any_built_in(settings), *settings.patterns)
        ]
        self._finder = pl.any_horizontal(finders) if finders else None
        self._cards = settings.card_numbers

    def suspects(self, texts: pa.Array, most_bytes: int) -> pa.BooleanArray:
        """The texts that `scrub` might change."""
        found = pc.greater(pc.binary_length(texts), pa.scalar(most_bytes, pa.int64()))
        if self._finder is not None:
            # A call into polars costs as much as scanning 100 kB, so there is only one.
            matches = pl.DataFrame({"text": texts}).lazy().select(self._finder).collect(engine="in-memory")
            found = pc.or_(found, matches.to_series().to_arrow())
        return found.fill_null(False) if found.null_count else found

    def leaves_alone(self, columns: Sequence[pa.Array], most_bytes: int) -> bool:
        """One look at many columns of short texts, which is cheaper than one each."""
        texts = pa.concat_arrays([column.cast(pa.string()) for column in columns])
        return not self.suspects(texts.unique(), most_bytes).true_count

    def scrub(self, texts: pa.Array, most_bytes: int) -> pa.Array:
        """Gives `texts` itself if it has nothing to change. The cut comes last, so it hides no secret."""
        if not len(texts) or not (suspects := self.suspects(texts, most_bytes)).true_count:
            return texts
        distinct = texts.filter(suspects).dictionary_encode()
        series = pl.Series(distinct.dictionary)
        for rule in self._rules:
            series = series.str.replace_all(rule.pattern, rule.replacement)
        redacted = map(without_cards, series) if self._cards else series
        scrubbed = pa.array([_cut(text, most_bytes) for text in redacted], texts.type)
        return pc.replace_with_mask(texts, suspects, scrubbed.take(distinct.indices))


def _cut(text: str, most_bytes: int) -> str:
    encoded = text.encode()
    if len(encoded) <= most_bytes:
        return text
    return f"{encoded[:most_bytes].decode(errors='ignore')}…[cut from {len(encoded)} bytes]"


def map_texts(column: pa.Array, change: Callable[[pa.Array], pa.Array]) -> pa.Array:
    """Apply `change` to a column of text, or to the values of a column of maps."""
    if pa.types.is_map(column.type):
        return pa.MapArray.from_arrays(column.offsets, column.keys, map_texts(column.items, change))
    if pa.types.is_dictionary(column.type) or pa.types.is_string_view(column.type):
        return map_texts(column.cast(pa.large_string()), change)
    return change(column) if column.type in (pa.string(), pa.large_string()) else column
