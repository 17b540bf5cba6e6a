"""What is removed from spans before they are stored."""

from typing import Annotated

import polars as pl
from pydantic import AfterValidator

from fleetlens_core.settings.section import Section


def _check_pattern(pattern: str) -> str:
    """Tried on the engine that will run it. The pattern may itself be a secret, so no error repeats it."""
    try:
        empty = pl.Series([""]).str.contains(pattern).item()
    except pl.exceptions.PolarsError as error:
        lines = str(error).splitlines()
        cause = next((line[7:] for line in lines if line.startswith("error: ")), "it is too large")
        raise ValueError(f"not a usable regular expression: {cause}") from None
    if empty:
        raise ValueError("this pattern matches empty text, and so every value")
    return pattern


class RedactionSettings(Section):
    secrets: bool = True
    """Replace API keys, tokens, passwords and private keys."""
    emails: bool = False
    """Replace e-mail addresses."""
    card_numbers: bool = False
    """Replace payment card numbers that pass the Luhn check."""
    patterns: list[Annotated[str, AfterValidator(_check_pattern)]] = []
    """Further regular expressions to replace, in the syntax of Rust's `regex`: no look-around."""
    store_content: bool = True
    """False: prompts, arguments, results and error texts never reach the disk. Detectors still work."""
    keep_attributes: list[str] = []
    """Further attributes to store when `store_content` is false. A final `*` stands for any ending."""
