"""Finds and replaces secrets, e-mail addresses and card numbers in columns of text.

The patterns run on Rust's `regex`, which takes time linear in the length of the text. Values are often JSON,
or JSON inside JSON, and should stay valid. So no built-in pattern consumes a quote or part of an escape
sequence, and an escape sequence counts as a word boundary. `clean_histories.py` relies on that too.
"""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import polars as pl
import pyarrow as pa
import pyarrow.compute as pc

from fleetlens_core.settings.redaction import RedactionSettings

CUT_MARK = "…[cut from "
MARKER = "[REDACTED]"

_LARGE = pa.large_string()
_MAX_INT32 = 2**31 - 1


@dataclass(frozen=True)
class _Rule:
    pattern: str
    replacement: str = f"${{1}}{MARKER}"
    """By default the pattern's first group is the text before the secret, which is kept."""


_ESCAPE = r"\\[nrt]|\\u[0-9a-fA-F]{4}"
_BOUNDARY = rf"({_ESCAPE}|(?-u:\b))"
_URLSAFE = "[A-Za-z0-9_-]"
_TOKENS = (
    rf"sk-{_URLSAFE}{{20,}}",  # OpenAI, Anthropic, Langfuse and others
    r"[sr]k_(?:live|test)_[A-Za-z0-9]{16,}",  # Stripe
    r"whsec_[A-Za-z0-9+/=]{24,}",  # webhook signing keys
    r"(?:gh[pousr]|github_pat)_[A-Za-z0-9_]{30,}",
    rf"(?:glpat|xox[abeprs]|xapp)-{_URLSAFE}{{16,}}",  # GitLab, Slack
    r"(?:AKIA|ASIA)[A-Z0-9]{16}(?-u:\b)",  # AWS
    rf"(?:AIza|ya29\.|pypi-AgE){_URLSAFE}{{30,}}",  # Google, PyPI
    r"(?:hf_|gsk_|npm_|xai-|pplx-|lsv2_[a-z]{2}_)[A-Za-z0-9]{30,}[A-Za-z0-9_]*",
    rf"eyJ{_URLSAFE}{{8,}}\.eyJ{_URLSAFE}{{8,}}\.{_URLSAFE}*",  # JSON Web Tokens
)
_SECRET_NAMES = (
    "passw(?:or)?d|passphrase|secret|(?:api|secret|private|account|secret_?access)[_-]?key"
    "|(?:api|access|auth|refresh|session|bearer)[_-]?token"
)
_NAMES = f"(?i-u:{_SECRET_NAMES})"
_QUOTE = r"""\\*["']"""
_EQUALS = rf"(?:{_QUOTE})? *[:=] *"
_ASSIGNED = f"{_NAMES}{_EQUALS}"
# The first character of a quoted value. In the JSON `["Password: ", "x"]`, the comma does not start one.
_VALUE_START = r"""[^\s"'\\,:}\])]"""
_VALUE = r"""[^\s"'\\&,;<>(){}\[\]]"""  # one character of an unquoted value

_SECRETS = (
    _Rule(
        r"-----BEGIN [A-Z ]*PRIVATE KEY[A-Z ]*-----"
        r"(?:-?[A-Za-z0-9+/=:,]|\s|\\+[nr/])*(?:-----END [A-Z ]*-----)?",
        MARKER,
    ),
    _Rule(f"{_BOUNDARY}(?:{'|'.join(_TOKENS)})"),
    _Rule(rf"((?i-u:authorization)(?:{_QUOTE})? ?[:=] ?(?:{_QUOTE})?(?i-u:basic|bearer|token) ){_VALUE}+"),
    _Rule(r"((?i-u:bearer) )[A-Za-z0-9._~+/=-]{20,}"),
    _Rule(r"""(://[^\s"'\\/:@]*:)[^\s"\\/]+@""", f"${{1}}{MARKER}@"),
    _Rule(r"(hooks\.slack\.com/services/)[A-Za-z0-9/]{20,}"),
    _Rule(
        rf"((?:[?&](?i-u:token|sig|signature|x-amz-signature|x-amz-security-token)|_TOKEN)=){_VALUE}{{16,}}"
    ),
    # "token" and "cookie" have harmless meanings too, so these two rules also check the form of the value.
    _Rule(rf"""((?:["']token|_TOKEN){_EQUALS}{_QUOTE})[A-Za-z0-9._~+/=-]{{16,}}"""),
    _Rule(
        rf"""((?i-u:cookie){_EQUALS}(?:{_QUOTE})?){_URLSAFE}+={_VALUE}+(?:; ?[A-Za-z0-9_.-]+={_VALUE}*)*"""
    ),
    _Rule(rf"""({_ASSIGNED}"){_VALUE_START}(?:[^"\\\n]|\\.)*"""),
    _Rule(rf"""({_ASSIGNED}\\+"){_VALUE_START}[^"\\\n]*"""),
    _Rule(rf"""({_ASSIGNED}'){_VALUE_START}[^"'\\\n]*"""),
    _Rule(rf"({_NAMES}=){_VALUE}{{4,}}"),
    # Text after a colon may be prose ("Password: required"), so the value must contain a digit.
    _Rule(rf"({_NAMES}: ?)(?:{_VALUE}*[0-9]{_VALUE}{{3,}}|{_VALUE}{{3,}}[0-9]{_VALUE}*)"),
)
_ANY_SECRET = "|".join(rule.pattern for rule in _SECRETS)

_SECRET_KEY = re.compile(rf"(?:{_SECRET_NAMES}|(?:^|[._-])(?:authorization|cookie))$", re.IGNORECASE)
_KEY_ENDING = 32  # characters to search at the end of a key; longer than any secret name

# Latin letters only. In a script without spaces, a match would include the surrounding sentence.
_LETTER = "A-Za-z0-9À-ɏ"
_EMAIL = _Rule(rf"({_ESCAPE})?[{_LETTER}._%+-]+(?:@|%40)(?:[{_LETTER}-]+\.)+[A-Za-z]{{2,}}")

# Card numbers start with 2 to 6. This excludes timestamps in milliseconds or finer, which start with 1.
_CARD = "[2-6][0-9]{3}(?:[0-9]{9,15}|(?:[ -][0-9]{4}){3}|[ -][0-9]{6}[ -][0-9]{4,5})"
_POSSIBLE_CARD = rf"{_BOUNDARY}{_CARD}(?-u:\b)"
# A card number that is not part of a longer word, a decimal fraction or a UUID.
_WHOLE_CARD = re.compile(rf"(?:(?<=\\[nrt])|(?<!\w)(?<![0-9]\.)(?<![0-9a-f]{{4}}-)){_CARD}(?!-?\w)", re.ASCII)


class Scrubber:
    """Redacts and truncates columns of text. A column that needs no change is scanned but not copied."""

    def __init__(self, settings: RedactionSettings) -> None:
        self._secrets = settings.secrets
        self._other_rules = _other_rules(settings)
        finders = [
            pl.col("text").str.contains(each) for each in (*_built_in_patterns(settings), *settings.patterns)
        ]
        self._finder = pl.any_horizontal(finders) if finders else None
        self._cards = settings.card_numbers

    def candidates(self, texts: pa.Array, max_bytes: int) -> pa.BooleanArray:
        """Return a mask of the texts that `scrub` might change."""
        sizes = pc.binary_length(texts)
        found = pc.greater(sizes, pa.scalar(min(max_bytes, _MAX_INT32), sizes.type))
        if self._finder is not None and pc.max(sizes).as_py():
            # Each call into Polars costs as much as scanning 100 kB, so all the patterns share one call.
            matches = pl.DataFrame({"text": texts}).lazy().select(self._finder).collect(engine="in-memory")
            found = pc.or_(found, matches.to_series().to_arrow())
        return found.fill_null(False) if found.null_count else found

    def are_clean(self, columns: Sequence[pa.Array], max_bytes: int) -> bool:
        """Return True if no column needs scrubbing. For short texts, this is faster than a scan of each."""
        texts = pa.concat_arrays([each if each.type == _LARGE else each.cast(_LARGE) for each in columns])
        return not self.candidates(texts.unique(), max_bytes).true_count

    def scrub(self, texts: pa.Array, max_bytes: int, candidates: pa.BooleanArray | None = None) -> pa.Array:
        """Return the redacted and truncated texts, or the same object if none needs a change.

        Truncation comes last. Otherwise it could shorten a secret so that no pattern matches what is left.
        """
        if not len(texts):
            return texts
        if candidates is None:
            candidates = self.candidates(texts, max_bytes)
        if not candidates.true_count:
            return texts
        distinct = texts.filter(candidates).dictionary_encode()
        series = pl.Series(distinct.dictionary)
        if self._secrets and series.str.contains(_ANY_SECRET).any():  # one scan often saves all of theirs
            series = _replaced(series, _SECRETS)
        series = _replaced(series, self._other_rules)
        redacted = map(_redact_cards, series) if self._cards else series
        scrubbed = pa.array([_truncate(text, max_bytes) for text in redacted], texts.type)
        return pc.replace_with_mask(texts, candidates, scrubbed.take(distinct.indices))


def map_texts(column: pa.Array, change: Callable[[pa.Array], pa.Array]) -> pa.Array:
    """Apply `change` to a text column, or to the values of a map column. Other columns are not changed."""
    if pa.types.is_map(column.type):
        return pa.MapArray.from_arrays(column.offsets, column.keys, map_texts(column.items, change))
    if pa.types.is_dictionary(column.type) or pa.types.is_string_view(column.type):
        return map_texts(column.cast(pa.large_string()), change)
    return change(column) if column.type in (pa.string(), pa.large_string()) else column


def is_secret_key(key: str) -> bool:
    """Return True if the attribute's name says that its whole value is a secret."""
    return _SECRET_KEY.search(key[-_KEY_ENDING:]) is not None


def _truncate(text: str, max_bytes: int) -> str:
    encoded = text.encode()
    if len(encoded) <= max_bytes:
        return text
    return f"{encoded[:max_bytes].decode(errors='ignore')}{CUT_MARK}{len(encoded)} bytes]"


def _replaced(texts: pl.Series, rules: Sequence[_Rule]) -> pl.Series:
    for rule in rules:
        texts = texts.str.replace_all(rule.pattern, rule.replacement)
    return texts


def _other_rules(settings: RedactionSettings) -> list[_Rule]:
    return [
        *([_EMAIL] if settings.emails else ()),
        *(_Rule(pattern, MARKER) for pattern in settings.patterns),
    ]


def _built_in_patterns(settings: RedactionSettings) -> list[str]:
    """Return patterns that together match every text that a built-in rule would change."""
    return [
        *([_ANY_SECRET] if settings.secrets else ()),
        *([_EMAIL.pattern] if settings.emails else ()),
        *([_POSSIBLE_CARD] if settings.card_numbers else ()),
    ]


def _redact_cards(text: str) -> str:
    return _WHOLE_CARD.sub(lambda found: MARKER if _passes_luhn(found[0]) else found[0], text)


def _passes_luhn(number: str) -> bool:
    digits = [int(digit) for digit in reversed(number) if digit.isdigit()]
    return (sum(digits[::2]) + sum(sum(divmod(2 * digit, 10)) for digit in digits[1::2])) % 10 == 0
