"""What is recognised as a secret, an e-mail address or a card number.

The patterns run on Rust's `regex`, in time linear in the text. Values are often JSON, or JSON inside
JSON, so no built-in pattern consumes a quote or half an escape, and an escape counts as a word's edge.
"""

import re
from dataclasses import dataclass

from fleetlens_core.settings.redaction import RedactionSettings

MARKER = "[REDACTED]"


@dataclass(frozen=True)
class Rule:
    pattern: str
    replacement: str = f"${{1}}{MARKER}"
    """By default the first group is context, and stays."""


_ESCAPE = r"\\[nrt]|\\u[0-9a-fA-F]{4}"
_EDGE = rf"({_ESCAPE}|(?-u:\b))"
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
_GIVEN = rf"(?:{_QUOTE})? *[:=] *"
_ASSIGNED = f"{_NAMES}{_GIVEN}"
# What follows the closing quote of a text such as "Password: " must not pass for a quoted value.
_OPENING = r"""[^\s"'\\,:}\])]"""
_BARE = r"""[^\s"'\\&,;<>(){}\[\]]"""

_SECRETS = (
    Rule(
        r"-----BEGIN [A-Z ]*PRIVATE KEY[A-Z ]*-----"
        r"(?:-?[A-Za-z0-9+/=:,]|\s|\\+[nr/])*(?:-----END [A-Z ]*-----)?",
        MARKER,
    ),
    Rule(f"{_EDGE}(?:{'|'.join(_TOKENS)})"),
    Rule(rf"((?i-u:authorization)(?:{_QUOTE})? ?[:=] ?(?:{_QUOTE})?(?i-u:basic|bearer|token) ){_BARE}+"),
    Rule(r"((?i-u:bearer) )[A-Za-z0-9._~+/=-]{20,}"),
    Rule(r"""(://[^\s"'\\/:@]*:)[^\s"\\/]+@""", f"${{1}}{MARKER}@"),
    Rule(r"(hooks\.slack\.com/services/)[A-Za-z0-9/]{20,}"),
    Rule(rf"((?:[?&](?i-u:token|sig|signature|x-amz-signature|x-amz-security-token)|_TOKEN)=){_BARE}{{16,}}"),
    # A token may also be a word of a text or a page's cursor, and a cookie a biscuit.
    Rule(rf"""((?:["']token|_TOKEN){_GIVEN}{_QUOTE})[A-Za-z0-9._~+/=-]{{16,}}"""),
    Rule(rf"""((?i-u:cookie){_GIVEN}(?:{_QUOTE})?){_URLSAFE}+={_BARE}+(?:; ?[A-Za-z0-9_.-]+={_BARE}*)*"""),
    Rule(rf"""({_ASSIGNED}"){_OPENING}(?:[^"\\\n]|\\.)*"""),
    Rule(rf"""({_ASSIGNED}\\+"){_OPENING}[^"\\\n]*"""),
    Rule(rf"""({_ASSIGNED}'){_OPENING}[^"'\\\n]*"""),
    Rule(rf"({_NAMES}=){_BARE}{{4,}}"),
    # After a colon it may be prose ("Password: required"), so the value must have a digit.
    Rule(rf"({_NAMES}: ?)(?:{_BARE}*[0-9]{_BARE}{{3,}}|{_BARE}{{3,}}[0-9]{_BARE}*)"),
)

_SECRET_KEY = re.compile(rf"(?:{_SECRET_NAMES}|(?:^|[._-])(?:authorization|cookie))$", re.IGNORECASE)
_KEY_ENDING = 32  # characters; longer than any of the names

_LETTER = "A-Za-z0-9À-ɏ"  # not every script: those without spaces would lose the sentence around it
_EMAIL = Rule(rf"({_ESCAPE})?[{_LETTER}._%+-]+(?:@|%40)(?:[{_LETTER}-]+\.)+[A-Za-z]{{2,}}")

# Cards start with 2 to 6, which spares timestamps in milliseconds and finer.
_CARD = "[2-6][0-9]{3}(?:[0-9]{9,15}|(?:[ -][0-9]{4}){3}|[ -][0-9]{6}[ -][0-9]{4,5})"
_POSSIBLE_CARD = rf"{_EDGE}{_CARD}(?-u:\b)"
# Not inside a longer word, a decimal fraction or a UUID.
_WHOLE_CARD = re.compile(rf"(?:(?<=\\[nrt])|(?<!\w)(?<![0-9]\.)(?<![0-9a-f]{{4}}-)){_CARD}(?!-?\w)", re.ASCII)


def rules_for(settings: RedactionSettings) -> list[Rule]:
    return [
        *(_SECRETS if settings.secrets else ()),
        *([_EMAIL] if settings.emails else ()),
        *(Rule(pattern, MARKER) for pattern in settings.patterns),
    ]


def any_built_in(settings: RedactionSettings) -> list[str]:
    """Patterns that between them find every text that a built-in rule would change."""
    return [
        *(["|".join(rule.pattern for rule in _SECRETS)] if settings.secrets else ()),
        *([_EMAIL.pattern] if settings.emails else ()),
        *([_POSSIBLE_CARD] if settings.card_numbers else ()),
    ]


def is_secret_key(key: str) -> bool:
    """Whether an attribute's whole value is a secret."""
    return _SECRET_KEY.search(key[-_KEY_ENDING:]) is not None


def without_cards(text: str) -> str:
    return _WHOLE_CARD.sub(lambda found: MARKER if _passes_luhn(found[0]) else found[0], text)


def _passes_luhn(number: str) -> bool:
    digits = [int(digit) for digit in reversed(number) if digit.isdigit()]
    return (sum(digits[::2]) + sum(sum(divmod(2 * digit, 10)) for digit in digits[1::2])) % 10 == 0
