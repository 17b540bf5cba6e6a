"""Measures the CPU and memory use of another process, with its children. Linux only."""

from pathlib import Path

import psutil


class Usage:
    """CPU time is counted from when this object is created. The children must be running by then."""

    def __init__(self, process):
        parent = psutil.Process(process.pid)
        self._processes = [parent, *parent.children(recursive=True)]
        self._before = 0
        self._before = self.cpu_seconds()

    def cpu_seconds(self):
        return sum(sum(each.cpu_times()[:2]) for each in self._processes) - self._before

    def micros_per(self, spans):
        return round(self.cpu_seconds() / spans * 1e6, 1)

    def megabytes(self):
        return round(sum(each.memory_info().rss for each in self._processes) / 1e6)

    def peak_megabytes(self):
        """Add up each process's own peak. Pages that they share count in each."""
        statuses = (Path(f"/proc/{each.pid}/status").read_text() for each in self._processes)
        return round(sum(int(status.split("VmHWM:")[1].split()[0]) for status in statuses) * 1024 / 1e6)
