"""Redaction and cuts of what the dialects have read: the text in steps and scores."""

from collections.abc import Sequence
from typing import Any

import msgspec
import pyarrow as pa
import pyarrow.compute as pc

from fleetlens_collector.redaction.spans import NAME_BYTES
from fleetlens_collector.redaction.text import Scrubber, map_texts
from fleetlens_core.model.redacted import mark
from fleetlens_core.model.score import Score

_NOT_THE_SENDERS = {"trace_id", "span_id", "parent_span_id", "kind", "dialect", "error", "content"}
_PROSE = {"name", "error_message", "trace_state"}
_MOST_BYTES = 4 * NAME_BYTES  # above where the dialects cut, so that nothing is marked twice
_NO_LIMIT = 2**31
_SCORE_TEXTS = ("name", "label", "response_id")


class StepRedactor:
    def __init__(self, scrubber: Scrubber) -> None:
        self._scrubber = scrubber

    def steps(self, steps: pa.Table) -> pa.Table:
        if not steps.num_rows:
            return steps
        columns = {name: steps[name].combine_chunks() for name in steps.column_names}
        sent = [name for name in columns if name not in _NOT_THE_SENDERS]
        texts: list[pa.Array] = []

        def collect(column: pa.Array) -> pa.Array:
            texts.append(column)
            return column

        for name in sent:
            map_texts(columns[name], collect)
        if not self._scrubber.leaves_alone(texts, _MOST_BYTES):
            for name in sent:
                columns[name] = map_texts(columns[name], self._prose if name in _PROSE else self._identities)
        columns["content"] = map_texts(columns["content"], self._contents)
        return pa.table(columns)

    def scores(self, scores: Sequence[Score]) -> list[Score]:
        new = self._renamed([getattr(score, field) for score in scores for field in _SCORE_TEXTS])
        return [
            msgspec.structs.replace(score, **{field: new[getattr(score, field)] for field in _SCORE_TEXTS})
            for score in scores
        ]

    def _prose(self, texts: pa.Array) -> pa.Array:
        return self._scrubber.scrub(texts, _MOST_BYTES)

    def _identities(self, texts: pa.Array) -> pa.Array:
        """Runs are joined and grouped by these, so different values must stay different.

        Otherwise all the sessions that are named by e-mail address would become one.
        """
        scrubbed = self._prose(texts)
        if scrubbed is texts:
            return texts
        changed = pc.not_equal(texts, scrubbed).fill_null(False)
        pairs = zip(texts.filter(changed).to_pylist(), scrubbed.filter(changed).to_pylist(), strict=True)
        told_apart = [new + mark(old) for old, new in pairs]
        return pc.replace_with_mask(scrubbed, changed, pa.array(told_apart, texts.type))

    def _renamed(self, names: list[str]) -> dict[str, str]:
        return dict(zip(names, self._identities(pa.array(names, pa.string())).to_pylist(), strict=True))

    def _contents(self, contents: pa.Array) -> pa.Array:
        """These are digests, which must not be touched, among tool names and call ids, which must be."""
        suspects = self._scrubber.suspects(contents, _NO_LIMIT)
        if not suspects.true_count:
            return contents
        decoded: list[dict[str, Any]] = [
            msgspec.json.decode(text or "null") or {} for text in contents.filter(suspects).to_pylist()
        ]
        calls = [call for each in decoded for part in ("requests", "returns") for call in each.get(part, ())]
        places = [(call, field) for call in calls for field in ("tool", "call_id") if field in call]
        tools = [key[5:] for each in decoded for key in each.get("filled", ()) if key.startswith("tool:")]
        new = self._renamed([*(call[field] for call, field in places), *tools])
        for call, field in places:
            call[field] = new[call[field]]
        sources = {f"tool:{tool}": f"tool:{new[tool]}" for tool in tools}
        for each in decoded:
            if "filled" in each:
                each["filled"] = {sources.get(key, key): chars for key, chars in each["filled"].items()}
        encoded = pa.array([msgspec.json.encode(each) if each else b"" for each in decoded], contents.type)
        return pc.replace_with_mask(contents, suspects, encoded)
