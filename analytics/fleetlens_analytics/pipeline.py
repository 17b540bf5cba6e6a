"""Everything that analytics runs. A new detector or job is one more line here."""

from functools import partial

from fleetlens_analytics.baselines.entry_points import EntryPointLearner
from fleetlens_analytics.baselines.norms import NormLearner
from fleetlens_analytics.cohorts import jobs as cohorts
from fleetlens_analytics.detectors import (
    context,
    environment,
    environment_cost,
    false_completion,
    loops,
    model_changed,
    prefix_break,
    reward_hacking,
)
from fleetlens_analytics.detectors.assessment import Detector
from fleetlens_analytics.detectors.context import jobs as context_jobs
from fleetlens_analytics.detectors.environment import jobs as environment_jobs
from fleetlens_analytics.detectors.repeated import jobs as repeated_jobs
from fleetlens_analytics.detectors.repeated import replay_divergence, split_leak
from fleetlens_analytics.erasure import jobs as erasure
from fleetlens_analytics.incidents import jobs as incidents
from fleetlens_analytics.runs import jobs as runs
from fleetlens_analytics.tracker.job import Tracker
from fleetlens_core.jobs import JobFactory

DETECTORS: list[Detector] = [
    loops.assess,
    context.assess,
    prefix_break.assess,
    model_changed.assess,
    false_completion.assess,
    reward_hacking.assess,
    environment.assess,
    environment_cost.assess,
    split_leak.assess,
    replay_divergence.assess,
]

REPLICA_JOBS: list[JobFactory] = [partial(Tracker, detectors=DETECTORS)]
"""Each replica runs these on its share of the traces."""

FLEET_JOBS: list[JobFactory] = [
    *runs.JOBS,
    EntryPointLearner,
    NormLearner,
    *context_jobs.JOBS,
    *environment_jobs.JOBS,
    *repeated_jobs.JOBS,
    *cohorts.JOBS,
    *incidents.JOBS,
    *erasure.JOBS,
]
"""These see every trace, and run in one place."""
