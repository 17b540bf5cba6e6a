"""Settings that say what to remove from spans before they are stored."""

from typing import Annotated

from pydantic import AfterValidator

from fleetlens_core.settings.section import Section


def check_pattern(pattern: str) -> str:
    """Check the pattern with the engine that will run it. It may be a secret, so errors never quote it."""
    import polars as pl  # here, so that the receiving process can read settings without it

    try:
        empty = pl.Series([""]).str.contains(pattern).item()
    except pl.exceptions.PolarsError as error:
        lines = str(error).splitlines()
        cause = next((line[7:] for line in lines if line.startswith("error: ")), "it is too large")
        raise ValueError(f"not a usable regular expression: {cause}") from None
    if empty:
        raise ValueError("this pattern matches empty text, so it would match every value")
    return pattern


class RedactionSettings(Section):
    secrets: bool = True
    """Replace API keys, tokens, passwords and private keys."""
    emails: bool = False
    """Replace e-mail addresses."""
    card_numbers: bool = False
    """Replace payment card numbers that pass the Luhn check."""
    patterns: list[Annotated[str, AfterValidator(check_pattern)]] = []
    """More regular expressions to replace. The syntax is that of Rust's `regex`, which has no look-around."""
    store_content: bool = True
    """If false, prompts, arguments, results and error texts never reach the disk. Detectors still work."""
    keep_attributes: list[str] = []
    """More attributes to store when `store_content` is false. A final `*` matches any ending."""
