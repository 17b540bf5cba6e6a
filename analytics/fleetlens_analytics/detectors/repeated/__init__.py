"""Work that comes twice: a task under two splits, or a message in two runs.

No one trace shows either. A detector leaves a few facts in its run's details, the job sets them beside
other runs' and sends the run a note, and the detector makes a finding of that.
"""

from fleetlens_analytics.detectors.repeated import replay_divergence, split_leak

SPLIT_LEAK = split_leak.DETECTOR
REPLAY_DIVERGENCE = replay_divergence.DETECTOR
