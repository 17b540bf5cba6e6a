"""Removes what changes from one call to the next without meaning anything: ids, times, durations."""

import re
import string

from fleetlens_collector.digests.phrases import split_words

# Per-call values sit in a header or a footer. The middle of a longer text is compared as it is.
_HEAD, _TAIL = 4096, 2048
_GAP = "_0_"  # stands for a removed value, so that a label before it is treated alike
_MOST_IDS = 4  # more than this are the data, as on a page of records

_MONTH = r"(?:Jan|Feb|Mar|Apr|May|Jun|Jul|Aug|Sep|Oct|Nov|Dec)[a-z]{0,6}"
_CLOCK = r":\d\d(?::\d\d(?:[.,]\d{1,9})?)?(?:[ ]?[AaPp][Mm]\b)?(?:Z|[+-]\d\d:?\d\d)?"
# It opens with one digit so that the engine skips quickly over text without any.
_TIME = re.compile(
    rf"""\d(?<![\d.]\d)(?:
        \d{{0,3}}[-/.]\d\d?[-/.]\d{{1,4}}(?:T|,?\ )\d\d?{_CLOCK}
      | \d?[ /]{_MONTH}[ /]\d{{4}}[ :,]{{1,2}}\d\d?{_CLOCK}
      | \d?(?=:\d\d:\d\d|:\d\d\ ?(?:[AaPp][Mm]|UTC|GMT)\b){_CLOCK}
      | \d{{7}}T\d{{6}}Z?
      | (?<=[12])\d{{9}}(?:\d{{3}}){{0,3}}(?:\.\d{{1,9}})?(?![\w-])(?<![A-Za-z]\d{{10}})
      | (?<!\w\d)\d{{0,8}}(?:\.\d{{1,18}})?\ ?(?:[mnuµ]?s|secs?|(?:milli)?seconds?)\b
      | (?<=0)x[0-9a-f]{{8,16}}\b
      | (?<=datetime\(\d)\d{{3}}(?:,\ \d{{1,6}}){{4,6}}
    )""",
    re.VERBOSE,
)
_LABELS = (
    "request req trace rid ref reference nonce etag timestamp ts attempt attempts retry retries pid "
    "elapsed latency duration took corr correlation"
)
_ID_LABELS = (
    "request req trace span corr correlation call invocation execution transaction txn ray "
    "response query audit"
)
_UNITS = "time ms s seconds"
_BEFORE_VALUE = r"""\\?["']?[ :=#]{1,3}\\?["']?"""
# A short random id often has no digit. Under a vaguer label than `request_id`, it must not look like a word.
_LABELLED = re.compile(
    rf"""\b(?:
        ((?:{_ID_LABELS.replace(" ", "|")})[-_ ]?id){_BEFORE_VALUE}
      | ((?:{_LABELS.replace(" ", "|")})(?:_?(?:{_UNITS.replace(" ", "|")}))?){_BEFORE_VALUE}
        (?=[\w.-]{{0,40}}\d|(?-i:\w{{0,40}}[a-z][A-Z]|[A-Z]{{2,40}}[a-z]|[a-f]{{6}}))
      | (?-i:req[-_](?=[^\W_]{{6,64}}\b))
    )[\w.-]{{1,64}}""",
    re.IGNORECASE | re.VERBOSE,
)
# That search is slow, so it is made only where one of these words occurs, near either end of the text.
_LABEL_WORDS = frozenset(
    (label + ending).encode()
    for labels, endings in ((_ID_LABELS, "id"), (_LABELS, _UNITS))
    for label in labels.split()
    for ending in ("", *endings.split())
)
_LABEL_REACH = 150

_ID_CHARACTERS = (string.ascii_letters + string.digits + "-_").encode()
_IN_NAMES = (string.ascii_lowercase + "-_").encode()
_SHORTEST_ID = 8
_ONLY_IDS = bytes(byte if byte in _ID_CHARACTERS else 32 for byte in range(256))
_SHAPES = bytes.maketrans(_ID_CHARACTERS, b"a" * 26 + b"A" * 26 + b"0" * 10 + b"--")
_HEX = re.compile(rb"(?:^|[-_])(?=[a-f]{0,31}\d)(?=\d{0,31}[a-f])[0-9a-f]{8,}(?:$|[-_])", re.I)
_SWITCHES = 4  # between digits, capitals and small letters; names such as `utf8Decoder` have fewer


def steady(text: str) -> str:
    """The text without its per-call values, unless they are all that it says."""
    if len(text) > _HEAD + _TAIL:
        return _strip(text[:_HEAD]) + text[_HEAD:-_TAIL] + _strip(text[-_TAIL:])
    stripped = " ".join(_strip(text).split())
    return stripped if any(map(str.isalnum, stripped)) else text


def _strip(text: str) -> str:
    tokens = text.encode("ascii", "replace").translate(_ONLY_IDS).split()
    long = {token for token in tokens if len(token) >= _SHORTEST_ID}
    ids = [token for token in long if token.strip(_IN_NAMES) and _is_id(token)]
    if len(ids) <= _MOST_IDS:
        for token in sorted(ids, key=lambda token: (-len(token), token)):
            text = text.replace(token.decode(), _GAP)
    text = _TIME.sub(_GAP, text)
    if len(text) > 2 * _LABEL_REACH:
        middle = text[_LABEL_REACH:-_LABEL_REACH]
        text = _unlabel(text[:_LABEL_REACH]) + middle + _unlabel(text[-_LABEL_REACH:])
    else:
        text = _unlabel(text)
    return text.replace(_GAP, "")


def _unlabel(text: str) -> str:
    return text if _LABEL_WORDS.isdisjoint(split_words(text)) else _LABELLED.sub(r"\1\2", text)


def _is_id(token: bytes) -> bool:
    shape = token.translate(_SHAPES)
    if b"0" not in shape:
        return len(shape) >= 16 and shape.count(b"aA") >= _SWITCHES and b"AA" in shape
    if _HEX.search(token):
        return True
    if [len(part) for part in token.split(b"-")[-4:]] == [4, 4, 4, 12]:  # a UUID
        return True
    switches = sum(map(shape.count, (b"a0", b"0a", b"A0", b"0A", b"aA")))
    return switches >= _SWITCHES or (switches >= 2 and max(map(len, shape.split(b"-"))) >= 20)
