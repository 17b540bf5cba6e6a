"""The detectors for work that is done twice: `split_leak` and `replay_divergence`.

A single trace cannot show either problem, so they work in three stages. The assessment stores a few facts in
the run's details. `job` compares those with other runs and sends the run a note. The next assessment turns
the note into a finding. `input_index` finds near-duplicate inputs for `split_leak`.
"""

from fleetlens_analytics.detectors.repeated import replay_divergence, split_leak

SPLIT_LEAK = split_leak.DETECTOR
REPLAY_DIVERGENCE = replay_divergence.DETECTOR
