"""The parts that a context-length error is made of: a prompt or a context, a limit, and exceeding it.

The patterns are for lower-case ASCII in which identifiers are split into words, so that `n_ctx` is `n ctx`.
They must be valid in both Python's `re` and Rust's `regex`.
"""

TRANSLATIONS = {
    "上下文": " context window ",
    "提示词": " prompt ",
    "输入": " input ",
    "长度": " length ",
    "超过": " exceeds ",
    "超出": " exceeds ",
    "超长": " too long ",
    "过长": " too long ",
}
"""Several providers answer in Chinese."""
BOILERPLATE = r"(invalid|bad) (request|input|prompt)( error)?|request id|input (validation|value|type)"
"""Removed first. These name a prompt or a request in errors of every kind."""

_NEAR = r"[^\n]{0,80}"
_MAXIMUM = r"\bmax(imum)?( allowed| supported)?"
_EXCEEDS = (
    r"(exceed|overflow|too (long|large|big|many|small)|(longer|larger|greater|bigger|more) than|\bbeyond\b"
    r"|\b(over|above) (the|its|this)\b|(not|n't|cannot) fit|not enough|([\d)] ?|tokens )>)"
)
# A limit is stated, and then what broke it or what to do about it.
_OBJECTS = (
    r"\b(but|however|reduce|shorten|shorter|reached|hit|full|exhausted|(requested|got|received):? \d+)\b"
)
_BOUND = r"(must|should) (be|have) (<|less|at most|under|\[)"
_WINDOW = (
    r"(\bcontext (length|window|size|limit|tokens?)|\b(n|num) ctx\b|model'?s? context"
    rf"|{_MAXIMUM} (context|(model|seq|sequence) len))"
)
_PROMPT = r"(\b(prompts?|conversation|(chat|message) history)\b)"
_INPUT = r"(\b(inputs?|messages|request|sequence)\b|\bmessage (is|was|exceeds|too|length|tokens)\b)"
_SUBJECT = f"({_PROMPT}|{_INPUT})"


def _together(one: str, other: str) -> str:
    return f"{one}{_NEAR}{other}|{other}{_NEAR}{one}"


def _too_much(subject: str) -> str:
    return "|".join(
        (
            f"{subject}{_NEAR}({_EXCEEDS}|{_BOUND})",
            rf"{_EXCEEDS}[^\n]{{0,30}}{subject} (len|tokens?|limit|size)",
            rf"\b(reduce|shorten) (the |your )?((length|size) of (the |your )?)?{subject}",
            _together(subject, r"\d{3}[^\n]{0,30}\b(but|however|at most|up to|only)\b[^\n]{0,60}\d{3}"),
            _together(f"{_MAXIMUM} {subject} (len|tokens?)", _OBJECTS),
        )
    )


WINDOW_EXCEEDED = "|".join(
    (
        _together(_WINDOW, f"({_EXCEEDS}|{_OBJECTS})"),
        r"\bcontext (is |was |has been )?(exceeded|overflow|full|too (long|large))|\bout of context\b",
        rf"{_MAXIMUM} (context|prompt) length",
        "too many total text bytes",  # Bedrock's check of a prompt, before it counts the tokens
    )
)
"""Names the window itself, so it is an overflow whatever else the message mentions."""
PROMPT_TOO_LONG = "|".join(
    (
        _too_much(_PROMPT),
        r"\binput (is )?too long",
        rf"{_EXCEEDS} (the )?(model'?s? )?(max(imum)? )?token limit",
        _together(r"(too many tokens|token limit (is |was )?exceeded)", r"\b\d{4}"),
        rf"(\btotal (number of )?tokens|\btoken count){_NEAR}{_EXCEEDS}",
    )
)
INPUT_TOO_LONG = _too_much(_INPUT)
"""Any program may say this. It is about a prompt only if it counts tokens, or is a model call's error."""
MEASURES_SIZE = r"token|\b(len|long|large|big|size|limit|max|fit|short|reduce)"
"""A prompt can exceed other things, such as a filter's threshold."""
MEASURES_TOKENS = r"\btokens\b|\btoken (count|limit|length)"
MEASURES_LENGTH = r"\blength\b|\blong(er)?\b|\b(for|by) (the |this )?model\b|\bmodel'?s? (max|limit|capac)"

NAMES_PROMPT = rf"{_PROMPT}|\b(inputs?|messages)\b|tokens in (the )?request|you requested"
OUTPUT_LIMIT = r"\bmax (new |output |completion )?tokens|\b(output|completion) (tokens?|length|limit)"
"""An error that names this and no prompt is about the reply's limit."""
OTHER_LIMIT = (
    r"(\d|\b)(bytes?|[kmg]i?b)\b"
    r"|\b(payload|entity|body size|upload|attachments?|pixels|dimensions?)\b"
    r"|\b(image|file|pdf|audio|video|array|string|name|description|id)s?\b"
    r"[^\n]{0,20}(exceed|too (l|big)|above)"
    r"|(many|of|\d) (images|files|pages|tools|items|blocks|requests)\b"
    r"|\b(quota|budget|credits?|billing|balance|afford|deadline|timed out|timeout|took|retries)\b"
    r"|\b(seconds|duration|time limit|concurrent|score|minimum)\b"
)
"""A limit on something other than the prompt's tokens."""
