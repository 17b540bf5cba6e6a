"""What a phrase search reads: each span's folded text, and whether any of its content is missing."""

from fleetlens_core.store.migrations.schema import AddColumns, AddIndex, Change

# The collector fills these columns. The defaults are for spans that an earlier release stored, and only
# approximate `phrases.fold`. ClickHouse can decode XML's escapes, so JSON's are rewritten as those.
_SEARCHED_KEY = "input|output|prompt|completion|message|content|result|response|arg|instructions|exception"
_OTHER_KEY = "token|usage|model|reason|mime_type|role$|[._]id$"
_VALUES = (
    f"arrayFilter((value, key) -> match(key, '{_SEARCHED_KEY}') AND NOT match(key, '{_OTHER_KEY}'),"
    " arrayConcat(span_values, arrayFlatten(event_values)), arrayConcat(span_keys, arrayFlatten(event_keys)))"
)
_JOINED = f"concat(status_message, ' ', arrayStringConcat({_VALUES}, ' '))"
_AS_XML = rf"replaceRegexpAll(replaceAll({_JOINED}, '&', '&amp;'), '\\\\+u([0-9a-fA-F]{{4}})', '&#x\\1;')"
_UNESCAPED = rf"""replaceRegexpAll(decodeXMLComponent({_AS_XML}), '\\\\+(["/\\\\])', '\\1')"""
_SPACED = rf"replaceRegexpAll({_UNESCAPED}, '(\\\\[nrt]|\\s)+', ' ')"
_FOLDED = f"""lowerUTF8(toValidUTF8(replaceAll(replaceAll({_SPACED}, '": ', '":'), ', "', ',"')))"""

_COLUMNS = (
    f"search_text String DEFAULT {_FOLDED} CODEC(ZSTD(1))",
    f"has_content Bool DEFAULT notEmpty({_VALUES})",
    "is_cut Bool DEFAULT span_dropped > 0 OR arrayExists(v -> v LIKE '%[cut from % bytes]', span_values)",
)
# Runs of four characters, not words: a phrase may be part of an id, or in a script without spaces. A phrase
# has many such runs, so one hash for each is enough to rule a granule out.
_INDEX = "by_text search_text TYPE ngrambf_v1(4, 16384, 1, 0) GRANULARITY 1"

CHANGES: list[Change] = [
    AddColumns(table="hot_spans", columns=_COLUMNS),
    AddColumns(table="spans", columns=_COLUMNS),
    AddIndex(table="hot_spans", index=_INDEX),
    AddIndex(table="spans", index=_INDEX),
]
