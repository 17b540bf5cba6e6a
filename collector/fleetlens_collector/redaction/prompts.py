"""Prepares prompts for storage: removes secrets, masks dates and ids, and hashes text that may not stay."""

import re

import polars as pl
import pyarrow as pa
from xxhash import xxh3_64_hexdigest

from fleetlens_collector.redaction.scrubber import Scrubber
from fleetlens_core.model.prompt import HASHED_SENTENCE, PLACEHOLDER, SENTENCE_BREAK

_NO_LIMIT = 2**31
_MAX_CHARS = 100_000  # a longer prompt keeps both ends, and a hash of the middle

_WEEKDAYS = (
    "(?:Mon|Tues|Wednes|Thurs|Fri|Satur|Sun)day|(?:Mon|Diens|Donners|Frei|Sams|Sonn)tag|Mittwoch"
    "|(?:lun|mar|mercre|jeu|vendre|same)di|dimanche|lunes|martes|miércoles|jueves|viernes|sábado|domingo"
)
_SHORT_WEEKDAYS = "Mon|Tues?|Wed|Thur?s?|Fri|Sat|Sun"
_MONTHS = (
    "Jan(?:uary?)?|Feb(?:ruary?)?|Mar(?:ch)?|Apr(?:il)?|May|June?|July?|Aug(?:ust)?|Sep(?:t|tember)?"
    "|Oct(?:ober)?|Nov(?:ember)?|Dec(?:ember)?|März|Mai|Ju[nl]i|Oktober|Dezember"
    "|janvier|février|mars|avril|mai|juin|juillet|août|septembre|octobre|novembre|décembre"
    "|enero|febrero|marzo|abril|mayo|ju[nl]io|agosto|septiembre|octubre|noviembre|diciembre"
)
_DAY = "[0-9]{1,2}(?:st|nd|rd|th|er)?"
_YEAR = "20[0-9]{2}"
_CLOCK = r"[0-9]{1,2}:[0-9]{2}(?::[0-9]{2}(?:\.[0-9]+)?)?(?: ?[AaPp][Mm])?(?:Z|[+-][0-9]{2}:?[0-9]{2})?"
_DATES = (
    rf"{_YEAR}[-/.][0-9]{{1,2}}[-/.][0-9]{{1,2}}(?:[T ]{_CLOCK})?",
    rf"{_YEAR}(?:0[1-9]|1[0-2])[0-3][0-9]",
    rf"[0-9]{{1,2}}[-/.][0-9]{{1,2}}[-/.]{_YEAR}|[0-9]{{1,2}}/[0-9]{{1,2}}/[0-9]{{2}}",
    rf"{_DAY}\.?(?: of | de |[ -])(?:{_MONTHS})(?:(?:,? | de |-){_YEAR})?",
    rf"(?:{_MONTHS})\.?,? (?:{_YEAR}|{_DAY}(?: {_CLOCK})?(?:,? {_YEAR})?)",
)
_EDGE = r"(?-u:\b)"
# A date is the same in every run for a day, so no count of runs could show that it is a placeholder.
_MASKS = (
    (rf"[\s{PLACEHOLDER}]*\n[\s{PLACEHOLDER}]*", "\n"),
    (rf"[ \t]{{2,}}|[\t\r{PLACEHOLDER}]", " "),
    (
        rf"{_EDGE}(?:[0-9a-fA-F]{{8}}(?:-[0-9a-fA-F]{{4}}){{3}}-[0-9a-fA-F]{{12}}|[0-9a-f]{{16,}}){_EDGE}",
        "{id}",
    ),
    (rf"{_EDGE}(?:(?:{_SHORT_WEEKDAYS}),? )?(?:{'|'.join(_DATES)}){_EDGE}", "{date}"),
    (rf"{_YEAR}年[0-9]{{1,2}}月[0-9]{{1,2}}日|星期[一二三四五六日天]|[月火水木金土日]曜日", "{date}"),
    (rf"{_EDGE}(?i:{_WEEKDAYS}){_EDGE}", "{weekday}"),
    (rf"{_EDGE}{_CLOCK}{_EDGE}", "{time}"),
)

# A name is a run of capitalised words. Between two of them may be particles, as in "Ana de la Cruz".
_PARTICLE = "(?:d[aeiou]|d[ao]s|de[lnr]|della|l[aeo]|l[ao]s|v[ao]n|te[nr]|zu|bin|bint|ibn|[ae]l)"
_CAPITALISED = r"[A-ZÀ-Þ][\w'-]*"
_NAMES = re.compile(rf" {_CAPITALISED}(?:(?: {_PARTICLE}){{0,2}} (?:d'|[ae]l-)?{_CAPITALISED})*")
_LONG_SENTENCE_WORDS = 8


class PromptRedactor:
    def __init__(self, scrubber: Scrubber, *, store_content: bool) -> None:
        self._scrubber = scrubber
        self._store_content = store_content

    def prompts(self, prompts: pa.Table) -> pa.Table:
        if not prompts.num_rows:
            return prompts
        text = pl.col("text")
        for pattern, mask in _MASKS:
            text = text.str.replace_all(pattern, mask)
        scrubbed = pl.DataFrame({"text": self._scrubber.scrub(prompts["text"].combine_chunks(), _NO_LIMIT)})
        texts = map(_shortened, scrubbed.select(text.str.strip_chars()).to_series())
        stored = pa.array(texts if self._store_content else map(_hashed, texts), pa.large_string())
        return prompts.set_column(prompts.column_names.index("text"), "text", stored)


def _shortened(text: str) -> str:
    if len(text) <= _MAX_CHARS:
        return text
    half = _MAX_CHARS // 2
    return f"{text[:half]}\n[cut {xxh3_64_hexdigest(text[half:-half].encode())}]\n{text[-half:]}"


def _hashed(text: str) -> str:
    """Replace each sentence with a hash that is too short to identify it.

    Sentences do not overlap, so one gives no clue to the next. A hash has 16 bits, and only 8 for a short
    sentence, because a dictionary could list all of those. Very many sentences therefore fit each hash.
    Names are left out of it, and add a second, capitalised word of 8 bits. An edit then shows even in a
    sentence whose names vary.
    """
    lines = []
    for sentence in filter(None, SENTENCE_BREAK.split(text)):
        without_names, names = _NAMES.subn(" N", sentence)
        digits = 4 if without_names.count(" ") + 1 >= _LONG_SENTENCE_WORDS else 2
        line = HASHED_SENTENCE + xxh3_64_hexdigest(without_names.encode())[:digits]
        lines.append(f"{line} N{xxh3_64_hexdigest(sentence.encode())[:2]}" if names else line)
    return "\n".join(lines)
