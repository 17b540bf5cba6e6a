"""Remembers how far a demo got, so that the next one on that data directory sends no period twice."""

from pathlib import Path

from fleetlens_core.errors import FleetlensError


class Progress:
    """A file, because the store does not show spans that are still in the spool."""

    def __init__(self, data_dir: Path) -> None:
        self._path = data_dir / "demo-sent-until"

    def read(self) -> int:
        """Return the instant up to which earlier demos sent runs, or 0 if there was none."""
        try:
            return int(self._path.read_text())
        except FileNotFoundError:
            return 0
        except ValueError:
            raise FleetlensError(f"{self._path} is damaged. Choose another --data-dir.") from None

    def write(self, instant: int) -> None:
        draft = self._path.with_suffix(".new")
        draft.write_text(str(instant))
        draft.replace(self._path)
