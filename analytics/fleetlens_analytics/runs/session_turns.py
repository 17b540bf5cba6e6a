"""Joins the conversations of a session's runs, each of which may begin by repeating the earlier ones."""

from collections import Counter
from collections.abc import Sequence

from fleetlens_analytics.runs.conversation import Role, Turn, canonical_arguments


class SessionTurns:
    """Give it the runs in order. History that no earlier run showed, such as a dropped run's, is kept."""

    def __init__(self) -> None:
        self._shown: Counter[tuple[Role, str, str]] = Counter()

    def add(self, turns: Sequence[Turn]) -> list[Turn]:
        """Return the turns of the next run that are not repeats."""
        new: list[Turn] = []
        unclaimed = self._shown.copy()
        repeated_calls = 0
        for turn in turns:
            is_call = turn.role is Role.TOOL_CALL
            key = turn.role, turn.tool * is_call, canonical_arguments(turn.text) if is_call else turn.text
            # A tool's span and a message often write one result differently, so it goes with its call.
            if turn.is_history and turn.role is Role.TOOL_RESULT and repeated_calls:
                repeated_calls -= 1
                unclaimed[key] -= 1
            elif turn.is_history and unclaimed[key] > 0:
                unclaimed[key] -= 1
                repeated_calls = repeated_calls + 1 if is_call else 0
            else:
                self._shown[key] += 1
                new.append(turn)
        return new
