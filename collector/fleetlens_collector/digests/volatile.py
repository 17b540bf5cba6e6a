"""Removes what changes from one call to the next without meaning anything: ids, times, durations."""

import re
import string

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
    )""",
    re.VERBOSE,
)
_LABELS = (
    r"(?:request|req|trace|span|correlation|call|invocation|execution|transaction|txn|ray)[-_ ]?id"
    r"|request|req|trace|rid|ref|reference|nonce|etag|timestamp|ts|attempts?|retry|retries|pid"
    r"|(?:elapsed|latency|duration|took)(?:_?(?:time|ms|s|seconds))?|time_?ms"
)
_LABELLED = re.compile(
    rf"""\b({_LABELS})\\?["']?[ :=#]{{1,3}}\\?["']?(?=[\w.-]{{0,40}}\d)[\w.-]{{1,64}}""", re.I
)
_LABEL_REACH = 150  # from either end; this search is the slow one

_ID_CHARACTERS = (string.ascii_letters + string.digits + "-_").encode()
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
    ids = {token for token in tokens if len(token) >= 8 and not token.isalpha() and _is_id(token)}
    if len(ids) <= _MOST_IDS:
        for token in sorted(ids, key=len, reverse=True):
            text = text.replace(token.decode(), _GAP)
    text = _TIME.sub(_GAP, text)
    if len(text) > 2 * _LABEL_REACH:
        middle = text[_LABEL_REACH:-_LABEL_REACH]
        text = _unlabel(text[:_LABEL_REACH]) + middle + _unlabel(text[-_LABEL_REACH:])
    else:
        text = _unlabel(text)
    return text.replace(_GAP, "")


def _unlabel(text: str) -> str:
    return _LABELLED.sub(r"\1", text)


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
