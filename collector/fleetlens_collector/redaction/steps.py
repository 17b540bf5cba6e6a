"""Redacts and truncates the texts in steps and scores."""

from collections.abc import Sequence
from typing import Any

import msgspec
import pyarrow as pa
import pyarrow.compute as pc

from fleetlens_collector.redaction.scrubber import Scrubber, map_texts
from fleetlens_collector.redaction.spans import MAX_NAME_BYTES
from fleetlens_core.model.redacted import hash_suffix
from fleetlens_core.model.score import Score

# These columns hold ids or values that Fleetlens computed. `content` is handled separately.
_SKIPPED_COLUMNS = {"trace_id", "span_id", "parent_span_id", "kind", "dialect", "error", "content"}
# Every other text column is an identifier.
_FREE_TEXT_COLUMNS = {"name", "error_message", "trace_state"}
_MAX_BYTES = 4 * MAX_NAME_BYTES  # above the normaliser's limits, so that no text is truncated twice
_NO_LIMIT = 2**31
_SCORE_TEXTS = ("name", "label", "response_id")


class StepRedactor:
    def __init__(self, scrubber: Scrubber) -> None:
        self._scrubber = scrubber

    def steps(self, steps: pa.Table) -> pa.Table:
        if not steps.num_rows:
            return steps
        columns = dict(zip(steps.column_names, steps.combine_chunks().to_batches()[0].columns, strict=True))
        sent = [name for name in columns if name not in _SKIPPED_COLUMNS]
        texts: list[pa.Array] = []

        def collect(column: pa.Array) -> pa.Array:
            texts.append(column)
            return column

        for name in sent:
            map_texts(columns[name], collect)
        if not self._scrubber.are_clean(texts, _MAX_BYTES):
            for name in sent:
                columns[name] = map_texts(
                    columns[name],
                    self._redact_text if name in _FREE_TEXT_COLUMNS else self._redact_identifiers,
                )
        columns["content"] = map_texts(columns["content"], self._redact_content)
        return pa.table(columns)

    def scores(self, scores: Sequence[Score]) -> list[Score]:
        texts = {getattr(score, field) for score in scores for field in (*_SCORE_TEXTS, "reason")}
        if not texts or self._scrubber.are_clean([pa.array(texts, pa.string())], _MAX_BYTES):
            return list(scores)
        new = self._replacements([getattr(score, field) for score in scores for field in _SCORE_TEXTS])
        reasons = self._redact_text(pa.array([score.reason for score in scores], pa.string())).to_pylist()
        return [
            msgspec.structs.replace(
                score, reason=reason, **{field: new[getattr(score, field)] for field in _SCORE_TEXTS}
            )
            for score, reason in zip(scores, reasons, strict=True)
        ]

    def _redact_text(self, texts: pa.Array) -> pa.Array:
        return self._scrubber.scrub(texts, _MAX_BYTES)

    def _redact_identifiers(self, texts: pa.Array) -> pa.Array:
        """Redact identifiers, and add a hash of the original to each one that changes.

        Runs are joined and grouped by identifiers, so different values must stay different. Otherwise all the
        sessions whose id is an e-mail address would become one session.
        """
        scrubbed = self._redact_text(texts)
        if scrubbed is texts:
            return texts
        changed = pc.not_equal(texts, scrubbed).fill_null(False)
        pairs = zip(texts.filter(changed).to_pylist(), scrubbed.filter(changed).to_pylist(), strict=True)
        with_hashes = [new + hash_suffix(old) for old, new in pairs]
        return pc.replace_with_mask(scrubbed, changed, pa.array(with_hashes, texts.type))

    def _replacements(self, names: list[str]) -> dict[str, str]:
        return dict(
            zip(names, self._redact_identifiers(pa.array(names, pa.string())).to_pylist(), strict=True)
        )

    def _redact_content(self, contents: pa.Array) -> pa.Array:
        """Redact the tool names and call ids in the JSON of `Step.content`, without touching its digests."""
        candidates = self._scrubber.candidates(contents, _NO_LIMIT)
        if not candidates.true_count:
            return contents
        decoded: list[dict[str, Any]] = [
            msgspec.json.decode(text or "null") or {} for text in contents.filter(candidates).to_pylist()
        ]
        calls = [call for each in decoded for part in ("requests", "returns") for call in each.get(part, ())]
        places = [(call, field) for call in calls for field in ("tool", "call_id") if field in call]
        tools = [
            key.removeprefix("tool:")
            for each in decoded
            for key in each.get("filled", ())
            if key.startswith("tool:")
        ]
        new = self._replacements([*(call[field] for call, field in places), *tools])
        for call, field in places:
            call[field] = new[call[field]]
        sources = {f"tool:{tool}": f"tool:{new[tool]}" for tool in tools}
        for each in decoded:
            if "filled" in each:
                each["filled"] = {sources.get(key, key): chars for key, chars in each["filled"].items()}
        encoded = pa.array([msgspec.json.encode(each) if each else b"" for each in decoded], contents.type)
        return pc.replace_with_mask(contents, candidates, encoded)
