"""Removes volatile values from a tool's result: request ids, timestamps and durations.

They change on every call even when the result is the same, and would hide the repeats that make a loop.
"""

import re
import string

from fleetlens_collector.digests.phrases import single_spaced, split_words

# Volatile values are usually in a header or a footer, so only this many characters at each end are searched.
_HEAD, _TAIL = 4096, 2048
_PLACEHOLDER = "_0_"  # replaces a removed value for a moment, so that the label before it still matches
_MAX_IDS = 4  # a text with more ids is a list of records, and its ids are the data

_MONTH = r"(?:Jan|Feb|Mar|Apr|May|Jun|Jul|Aug|Sep|Oct|Nov|Dec)[a-z]{0,6}"
_CLOCK = r":\d\d(?::\d\d(?:[.,]\d{1,9})?)?(?:[ ]?[AaPp][Mm]\b)?(?:Z|[+-]\d\d:?\d\d)?"
# The pattern starts with a single digit, so that the engine quickly skips text that has no digits. The lines
# match two forms of date with time, a time of day, a timestamp in a file's name, a Unix time, a duration, a
# memory address and a Python `datetime(...)`.
_TIME = re.compile(
    rf"""\d(?<![\d.]\d)(?:
        \d{{0,3}}[-/.]\d\d?[-/.]\d{{1,4}}(?:T|,?\ )\d\d?{_CLOCK}
      | \d?[ /]{_MONTH}[ /]\d{{4}}[ :,]{{1,2}}\d\d?{_CLOCK}
      | \d?(?=:\d\d:\d\d|:\d\d\ ?(?:[AaPp][Mm]|UTC|GMT)\b){_CLOCK}
      | \d{{3}}-?\d\d-?\d\d[T_]\d\d[-_]?\d\d[-_]?\d\d(?:[-_.]\d{{1,9}})?Z?
      | (?<=[12])\d{{9}}(?:\d{{3}}){{0,3}}(?:\.\d{{1,9}})?(?![\w-])(?<![A-Za-z]\d{{10}})
      | (?<!\w\d)\d{{0,8}}(?:\.\d{{1,18}})?\ ?(?:[mnuµ]?s|secs?|(?:milli)?seconds?)\b
      | (?<=0)x[0-9a-f]{{8,16}}\b
      | (?<=datetime\(\d)\d{{3}}(?:,\ \d{{1,6}}){{4,6}}
    )""",
    re.VERBOSE,
)
# In ASCII text with 0 for each digit, every match of `_TIME` has this, which is faster to find.
_MAYBE_TIME = re.compile(rb"0(?::00|[T_]00|0{9}|00, 0|x[0a-f]{8}| ?(?:[mnu]?s\b|sec|milli))")
_AS_ZEROS = bytes.maketrans(string.digits.encode(), b"0" * 10)
_LABELS = (
    "request req trace rid ref reference nonce etag timestamp ts attempt attempts retry retries pid pgid "
    "elapsed latency duration took corr correlation"
)
_ID_LABELS = (
    "request req trace span corr correlation call invocation execution transaction txn ray "
    "response query audit"
)
_UNITS = "time ms s seconds"
_BEFORE_VALUE = r"""\\?["']?[ :=#]{1,3}\\?["']?"""
# Matches a label and its value. After a clear label such as `request_id` any value matches, because a short
# random id often has no digit. After a vague label such as `ref`, the value must not look like a word.
_LABELLED = re.compile(
    rf"""\b(?:
        ((?:{_ID_LABELS.replace(" ", "|")})[-_ ]?id){_BEFORE_VALUE}
      | ((?:{_LABELS.replace(" ", "|")})(?:_?(?:{_UNITS.replace(" ", "|")}))?){_BEFORE_VALUE}
        (?=[\w.-]{{0,40}}\d|(?-i:\w{{0,40}}[a-z][A-Z]|[A-Z]{{2,40}}[a-z]|[a-f]{{6}}))
      | (?-i:req[-_](?=[^\W_]{{6,64}}\b))
    )[\w.-]{{1,64}}""",
    re.IGNORECASE | re.VERBOSE,
)
# `_LABELLED` is slow, so it runs only if one of these words is within `_LABEL_CHARS` of an end of the text.
_LABEL_WORDS = frozenset(
    (label + ending).encode()
    for labels, endings in ((_ID_LABELS, "id"), (_LABELS, _UNITS))
    for label in labels.split()
    for ending in ("", *endings.split())
)
_LABEL_CHARS = 150
# Codex starts a command's output with a random id. Anywhere else, a chunk's id is data.
_OUTPUT_HEADER = re.compile(r"Chunk ID: [0-9a-f]{6}\s(?=Wall time)")

_ID_CHARACTERS = (string.ascii_letters + string.digits + "-_").encode()
_WORD_CHARACTERS = (string.ascii_lowercase + "-_").encode()
_MIN_ID_CHARS = 8
_ONLY_IDS = bytes(byte if byte in _ID_CHARACTERS else 32 for byte in range(256))
# Maps each character to its class, so that `Ab3-x` becomes `Aa0-a`.
_SHAPES = bytes.maketrans(_ID_CHARACTERS, b"a" * 26 + b"A" * 26 + b"0" * 10 + b"--")
_HEX = re.compile(rb"(?:^|[-_])(?=[a-f]{0,31}\d)(?=\d{0,31}[a-f])[0-9a-f]{8,}(?:$|[-_])", re.I)
# A random id changes this often between digits, capitals and small letters. `utf8Decoder` changes less often.
_MIN_CLASS_CHANGES = 4

# `main.c:42:5`, `app.ts(42,5)` or `at line 42, column 5`. It starts with a digit for speed, as `_TIME` does.
_LINE_NUMBER = re.compile(
    r"""\d(?<=[:(\[ ]\d)(?:
        (?<=\.[a-z][:(]\d) | (?<=\.[a-z]{2}[:(]\d) | (?<=\.[a-z]{3}[:(]\d) | (?<=\.[a-z]{4}[:(]\d)
      | (?<=,\ line\ \d) | (?<=(?:at|on)\ line\ \d) | (?<=:\[\d)(?=\d*,\d+\]\ )
    )\d*(?:(?:[:,]|,?\ col(?:umn)?\ )\d+)?""",
    re.VERBOSE,
)
_AFTER_FILE_NAME = re.compile(r"\.[a-z]{1,4}[:(]\d")
_MARGIN_NUMBER = re.compile(r"\d+ \|")  # compilers print these beside the source


def without_line_numbers(text: str) -> str:
    """Return the text without positions in source files, or the same object if it has none."""
    if len(text) > _HEAD + _TAIL:
        return text
    if not (_AFTER_FILE_NAME.search(text) or " line " in text or ":[" in text):
        return text
    stripped, count = _LINE_NUMBER.subn("", text)
    if not count:
        return text
    return _MARGIN_NUMBER.sub("", stripped) if "|" in stripped else stripped


def without_volatile_values(text: str) -> str:
    """Return the text without its volatile values. If nothing else is in it, return it unchanged."""
    if header := _OUTPUT_HEADER.match(text):
        text = text[header.end() :]
    if len(text) > _HEAD + _TAIL:
        return _strip(text[:_HEAD]) + text[_HEAD:-_TAIL] + _strip(text[-_TAIL:])
    stripped = single_spaced(_strip(text))
    return stripped if any(map(str.isalnum, stripped)) else text


def _strip(text: str) -> str:
    tokens = text.encode("ascii", "replace").translate(_ONLY_IDS).split()
    long = {token for token in tokens if len(token) >= _MIN_ID_CHARS and not token.isdigit()}
    ids = [token for token in long if token.strip(_WORD_CHARACTERS) and _is_id(token)]
    if 0 < len(ids) <= _MAX_IDS:
        for token in sorted(ids, key=lambda token: (-len(token), token)):
            text = text.replace(token.decode(), _PLACEHOLDER)
    if not text.isascii() or _MAYBE_TIME.search(text.encode().translate(_AS_ZEROS)):
        text = _TIME.sub(_PLACEHOLDER, text)
    if len(text) > 2 * _LABEL_CHARS:
        middle = text[_LABEL_CHARS:-_LABEL_CHARS]
        text = _strip_labelled(text[:_LABEL_CHARS]) + middle + _strip_labelled(text[-_LABEL_CHARS:])
    else:
        text = _strip_labelled(text)
    return text.replace(_PLACEHOLDER, "")


def _strip_labelled(text: str) -> str:
    return text if _LABEL_WORDS.isdisjoint(split_words(text)) else _LABELLED.sub(r"\1\2", text)


def _is_id(token: bytes) -> bool:
    shape = token.translate(_SHAPES)
    if b"0" not in shape:
        return len(shape) >= 16 and shape.count(b"aA") >= _MIN_CLASS_CHANGES and b"AA" in shape
    if _HEX.search(token):
        return True
    if [len(part) for part in token.split(b"-")[-4:]] == [4, 4, 4, 12]:  # a UUID
        return True
    changes = sum(map(shape.count, (b"a0", b"0a", b"A0", b"0A", b"aA")))
    return changes >= _MIN_CLASS_CHANGES or (changes >= 2 and max(map(len, shape.split(b"-"))) >= 20)
