"""A bad node also raises the failures of its tools and its provider. This picks the one to name."""

import math
from collections import Counter
from collections.abc import Sequence

from fleetlens_analytics.detectors.environment.trials import AGENT, NODE, Suspect, Trial, dependency
from fleetlens_analytics.statistics.sequential import bernoulli_divergence

_MOST = 0.7  # of the failures, for one tool or provider to be named
_INVOLVED = 0.2  # of the worst-hit agent's failures; other agents' healthy runs say nothing of its nodes
# In nats, that one node fails more than the rest, after allowing for having picked the worst.
_SURELY, _PROBABLY, _HARDLY = 6, 3, 1


def involved(suspect: Suspect, trials: Sequence[Trial]) -> list[Trial]:
    """The runs of the agents that the suspect's failures fall on."""
    hit = Counter(trial.agent for trial in trials if trial.blame.blow and trial.outcomes().get(suspect))
    least = _INVOLVED * max(hit.values(), default=1)
    return [trial for trial in trials if hit[trial.agent] >= least]


def culprit(
    alarmed: Suspect, trials: Sequence[Trial], *, several_nodes: bool, overdue: bool
) -> Suspect | None:
    """`trials` are the involved runs since the rise began. None: wait, or leave it to another's alarm."""
    blows = [trial.blame.blow for trial in trials if trial.blame.blow and trial.outcomes().get(alarmed)]
    if not blows:
        return None
    [(blamed, count)] = Counter(map(dependency, blows)).most_common(1)
    if blamed and count >= _MOST * len(blows):
        trials = [trial for trial in trials if blamed in trial.outcomes()]
    else:
        blamed = None
    node, evidence = _worst_node(trials)
    if evidence >= (_PROBABLY if overdue and alarmed.kind != NODE else _SURELY):
        return Suspect(NODE, node)
    if alarmed.kind == NODE:
        return None
    spread = evidence < _HARDLY and len({trial.node for trial in trials if trial.blame.blow}) > 1
    if several_nodes and not spread and not overdue:
        return None
    # An agent's alarm can sound first, when its failures are a dependency's and some background.
    if alarmed.kind == AGENT and not blamed and not overdue:
        return None
    return blamed or alarmed


def _worst_node(trials: Sequence[Trial]) -> tuple[str, float]:
    """By the likelihood ratio of a rate of its own against one rate for all."""
    runs = Counter(trial.node for trial in trials if trial.node)
    failures = Counter(trial.node for trial in trials if trial.node and trial.blame.blow)
    total, failed = runs.total(), failures.total()
    worst, most = "", 0.0
    for node, own_failures in failures.items():
        own, rest = runs[node], total - runs[node]
        if rest and own_failures / own > failed / total:
            evidence = float(
                own * bernoulli_divergence(own_failures / own, failed / total)
                + rest * bernoulli_divergence((failed - own_failures) / rest, failed / total)
            )
            worst, most = max((worst, most), (node, evidence - math.log(len(runs))), key=lambda pair: pair[1])
    return worst, most
