"""Measures another process's CPU and memory use. Linux only."""

from pathlib import Path

import psutil


class Usage:
    """CPU time is counted from when this object is created."""

    def __init__(self, process):
        self._process = psutil.Process(process.pid)
        self._before = 0
        self._before = self.cpu_seconds()

    def cpu_seconds(self):
        return sum(self._process.cpu_times()[:2]) - self._before

    def micros_per(self, spans):
        return round(self.cpu_seconds() / spans * 1e6, 1)

    def megabytes(self):
        return round(self._process.memory_info().rss / 1e6)

    def peak_megabytes(self):
        status = Path(f"/proc/{self._process.pid}/status").read_text()
        return round(int(status.split("VmHWM:")[1].split()[0]) * 1024 / 1e6)
