"""The one rule for loops: each round that brings a run nothing new adds evidence, and progress clears it.

Such a round is a *stall*. The other modules say which rounds are stalls, and of which kind. This one says how
much each kind weighs.
"""

import math
from collections import Counter
from dataclasses import dataclass, field
from enum import Enum

from fleetlens_core.model.step import Step

_PROOF_NEEDED = 10
"""With the default settings. So a stall with a `proof` of 1 confirms a loop at its tenth repeat."""
_MIN_ROUNDS = 3  # doing something twice is never a loop
_TOLERANCE = 1e-6  # for sums of fractions


class Stall(Enum):
    """Why a round showed no progress, and how much it adds to the *doubt* and to the *proof*.

    Enough doubt makes a suspicion, and enough proof confirms it. A kind of round that healthy runs also
    repeat many times adds no proof. No kind confirms a loop of single calls before the ninth call.
    """

    # Tool calls and replies.
    REPEATED = "the same call gets the same result", 1.0, 1.25
    MAYBE_STATUS = "the same call gets the same short answer", 1.0, 0.95
    NO_BACK_OFF = "a failing service is retried with no pause", 0.75, 1.0
    SAME_ERROR = "different calls get the same error", 0.6, 0.95
    NOTHING_FOUND = "reworded calls get the same result", 0.5, 0.7
    NOT_FIXED = "edits do not change the failure", 0.5, 0.95
    STILL_FAILING = "a failure stays the same while the run looks for its cause", 0.45, 0.4
    SAME_LABEL = "the same prompt gets the same short reply", 1.0, 0.5
    WAITING = "the answer does not change while the run waits", 0.25, 0.0
    UNCLEAR = "nothing visible changes", 0.45, 0.0
    OLD_WORDS = "results hold almost no word that the run has not seen", 0.38, 0.0
    HANDED_BACK = "the task comes back with no work done", 1.5, 2.0
    # Attempts and their reviews. These texts are public, as `evidence.reason`.
    ATTEMPT_RECURS = "attempts recur", 1.5, 2.0
    OBJECTION_RECURS = "the objection stays the same", 1.5, 1.5
    SCORE_LEVEL = "the score has stopped rising", 1.0, 1.25
    STARTS_OVER = "each draft starts over", 1.0, 1.25
    UNEXPLAINED = "attempts are rejected with no reason to learn from", 4 / 3, 0.0
    MAYBE_SEPARATE = "no attempt is approved", 0.8, 0.0
    REJECTED = "every revision is rejected", 0.8, 0.4

    def __init__(self, reason: str, doubt: float, proof: float) -> None:
        self.reason, self.doubt, self.proof = reason, doubt, proof


@dataclass(frozen=True, slots=True)
class Limits:
    doubt: float
    proof: float
    rounds: float = math.inf
    """More rounds than this confirm a loop, however little each of them proves. This is only for a series of
    one call, because a batch of different calls may have any length."""

    @classmethod
    def scaled(cls, stalls: int, default_stalls: int) -> "Limits":
        """`stalls` is how many make a suspicion. A user who raises that also asks for more proof."""
        return cls(stalls, _PROOF_NEEDED * stalls / default_stalls)


@dataclass(slots=True)
class Evidence:
    """What the rounds of one activity add up to, since it last made progress."""

    limits: Limits
    usual_rounds: int = 0
    """How many rounds healthy runs need. They raise no suspicion, and twice as many confirm nothing."""
    rounds: int = 1
    """The first round is the useful one, and the others are stalls."""
    doubt: float = 0
    proof: float = 0
    stalls: Counter[Stall] = field(default_factory=Counter)

    def add(self, stall: Stall, weight: float = 1, *, is_proof: bool = True) -> None:
        """Without `is_proof`, the round may be separate work that only looks the same. It adds only doubt."""
        self.rounds += 1
        self.stalls[stall] += 1
        self.doubt += stall.doubt * weight + _TOLERANCE
        if is_proof and stall.proof:
            self.proof += stall.proof * weight + _TOLERANCE

    @property
    def proves(self) -> bool:
        """True if the rounds would confirm a loop for a tool with no history."""
        return self.proof >= self.limits.proof or self.rounds > self.limits.rounds

    @property
    def suspects(self) -> bool:
        unusual = self.rounds >= _MIN_ROUNDS and self.rounds > self.usual_rounds
        return unusual and (self.proves or self.doubt >= self.limits.doubt)

    @property
    def confirms(self) -> bool:
        return self.suspects and self.proves and self.rounds > 2 * self.usual_rounds

    @property
    def main_stall(self) -> Stall:
        """The kind of stall that has added the most evidence."""
        return max(self.stalls, key=lambda stall: self.stalls[stall] * (stall.doubt + stall.proof))


@dataclass(slots=True)
class Series:
    """The steps of each round of one activity, and the steps at which the evidence became enough."""

    rounds: list[list[Step]]
    evidence: Evidence
    suspected_by: Step | None = None
    confirmed_by: Step | None = None

    def add(self, steps: list[Step], stall: Stall, weight: float = 1, *, is_proof: bool = True) -> None:
        self.rounds.append(steps)
        self.evidence.add(stall, weight, is_proof=is_proof)
        if self.evidence.suspects:
            self.suspected_by = self.suspected_by or steps[-1]
        if self.evidence.confirms:
            self.confirmed_by = self.confirmed_by or steps[-1]


def cycle_weight(moves: int) -> float:
    """Return the weight of a round of this many different moves, all of which are repeats."""
    return min((1 + moves) / 2, 3)
