"""The form in which text is searched. A stored text and a phrase both go through `fold`, and then compare.

Stored rows hold folded text, so a change to `fold` would hide them from some phrases.
"""

import re
import unicodedata
from bisect import bisect_left
from typing import NamedTuple

import msgspec

_MAX_NESTING = 4  # of JSON in a JSON string; tool arguments in a message have two levels
_UNICODE_ESCAPES = re.compile(r"(?:\\u[0-9a-fA-F]{4})+")
_ESCAPE = re.compile(rf"{_UNICODE_ESCAPES.pattern}|\\x[0-9a-fA-F]{{2}}|\\.", re.DOTALL)
_ESCAPED = {"n": "\n", "r": "\r", "t": "\t", "b": " ", "f": " ", "\\": "\\", "/": "/", '"': '"', "'": "'"}
# A string in JSON or in Python's `repr`. It has no closing quote if a length limit has cut it.
_STRING = re.compile(r""""[^"\\]*+(?:\\.[^"\\]*+)*+"?|'[^'\\]*+(?:\\.[^'\\]*+)*+'?""", re.DOTALL)
_STRUCTURE = re.compile(r"""[\[{]\s*["']""")
_SPACES = re.compile("  +")
_STRING_DECODER = msgspec.json.Decoder(str)


class Excerpt(NamedTuple):
    before: str
    match: str
    after: str


def fold(text: str) -> str:
    """Remove differences of case, Unicode form and white space. The result has no line feed."""
    if text.isascii():
        text = text.lower()
    else:
        text = unicodedata.normalize("NFKC", unicodedata.normalize("NFKC", text).casefold())
        # Turkish has a dotted capital I and a dotless small one.
        text = text.replace("i\u0307", "i").replace("\u0131", "i")
    text = text.replace("\n", " ").replace("\t", " ").replace("\r", " ")
    if "  " in text:
        text = _SPACES.sub(" ", text)
    # JSON is written both with and without these spaces.
    return text.replace('": ', '":').replace(', "', ',"')


def forms_of(phrase: str) -> list[str]:
    """Return what to look for: the phrase as typed, and as it reads if it was copied from escaped JSON."""
    typed = _decode_unicode(phrase.strip())
    forms = (fold(typed), fold(_ESCAPE.sub(_decode_escape, typed)))
    return [form for form in dict.fromkeys(forms) if form.strip()]


def unescape(text: str, nesting: int = 0) -> str:
    """Decode the escapes in the strings of any JSON or Python value in the text, which may be incomplete.

    In plain text a backslash stands for itself, as in `C:\\new`, unless it starts a Unicode escape.
    """
    if "\\" not in text or nesting == _MAX_NESTING:
        return text
    if text[0] == '"' and _STRING.fullmatch(text):
        start = 0
    elif structure := _STRUCTURE.search(text):
        start = structure.start()
    else:
        return _decode_unicode(text)
    decoded = _STRING.sub(lambda string: _decode_string(string[0], nesting), text[start:])
    return _decode_unicode(text[:start]) + decoded


def excerpt(text: str, form: str, context: int) -> Excerpt | None:
    """Return the first place where the folded text has `form`, with `context` characters on each side."""
    if form not in fold(text):
        return None
    # Folding changes lengths, so the ends are found by bisection.
    end = bisect_left(range(len(text)), True, key=lambda end: form in fold(text[:end]))
    start = end - bisect_left(range(end), True, key=lambda size: form in fold(text[end - size : end]))
    before, after = text[max(0, start - context) : start], text[end : end + context]
    return Excerpt(
        "…" * (start > context) + before, text[start:end], after + "…" * (end + context < len(text))
    )


def _decode_string(string: str, nesting: int) -> str:
    if "\\" not in string:
        return string
    quote = string[0]
    try:
        inner = _STRING_DECODER.decode(string)
    except msgspec.DecodeError:
        inner = _ESCAPE.sub(_decode_escape, string[1:].removesuffix(quote))
    return quote + unescape(inner, nesting + 1) + quote


def _decode_unicode(text: str) -> str:
    return _UNICODE_ESCAPES.sub(_decode_escape, text) if "\\u" in text else text


def _decode_escape(match: re.Match[str]) -> str:
    escape = match[0]
    if len(escape) == 2:
        return _ESCAPED.get(escape[1], escape)
    if escape[1] == "x":
        return chr(int(escape[2:], 16))
    return bytes.fromhex(escape.replace("\\u", "")).decode("utf-16-be", errors="replace")
