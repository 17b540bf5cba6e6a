"""When each open trace will have been quiet for long enough to close."""

import heapq


class Deadlines:
    """A heap with one live entry per trace. Postponing a deadline, the usual change, costs no push."""

    def __init__(self) -> None:
        self._at: dict[str, int] = {}
        self._heap: list[tuple[int, str]] = []

    def __len__(self) -> int:
        return len(self._at)

    def set(self, trace_id: str, deadline: int) -> None:
        earlier = self._at.get(trace_id)
        self._at[trace_id] = deadline
        if earlier is None or deadline < earlier:
            heapq.heappush(self._heap, (deadline, trace_id))
        if len(self._heap) > 2 * len(self._at) + 1000:
            self._heap = sorted((at, each) for each, at in self._at.items())

    def discard(self, trace_id: str) -> None:
        self._at.pop(trace_id, None)

    def due(self, now: int, most: int) -> list[str]:
        """They stay due until they are set again or discarded."""
        due: dict[str, int] = {}
        while self._heap and self._heap[0][0] <= now and len(due) < most:
            _, trace_id = heapq.heappop(self._heap)
            deadline = self._at.get(trace_id)
            if deadline is not None and deadline <= now:
                due[trace_id] = deadline
            elif deadline is not None:
                heapq.heappush(self._heap, (deadline, trace_id))
        for trace_id, deadline in due.items():
            heapq.heappush(self._heap, (deadline, trace_id))
        return list(due)
