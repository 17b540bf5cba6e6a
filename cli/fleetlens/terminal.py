"""Standard output and standard error. Text from spans is printed as plain text, never as markup."""

import logging
import re

from rich.console import Console
from rich.padding import Padding
from rich.text import Text

out = Console(markup=False, emoji=False, highlight=False)
err = Console(markup=False, emoji=False, highlight=False, stderr=True)

_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f]")


def printable(text: str) -> str:
    """Replace control characters, so that text from a span cannot send escape codes to the terminal."""
    return _CONTROL.sub(" ", text)


def print_line(text: str, style: str | None = None) -> None:
    """Leave wrapping to the terminal, so that a program can read the output line by line."""
    out.print(printable(text), style=style, soft_wrap=True)


def warn(message: str) -> None:
    err.print(f"warning: {printable(message)}", style="yellow", soft_wrap=True)


def start_logging(level: int = logging.INFO) -> None:
    """Log Fleetlens at `level` and libraries at WARNING. At INFO, some libraries log secret URLs."""
    logging.basicConfig(level=logging.WARNING, format="%(asctime)s %(levelname)s %(message)s")
    for package in (
        "fleetlens",
        "fleetlens_analytics",
        "fleetlens_api",
        "fleetlens_collector",
        "fleetlens_core",
    ):
        logging.getLogger(package).setLevel(level)
    # Hide these libraries' logs. The store reports the same failures, and says how to fix them.
    for library in ("clickhouse_connect", "urllib3"):
        logging.getLogger(library).handlers = [logging.NullHandler()]
        logging.getLogger(library).propagate = False


def print_indented(text: str, indent: int, style: str = "") -> None:
    out.print(Padding(Text(printable(text), style), (0, 0, 0, indent), expand=False))
