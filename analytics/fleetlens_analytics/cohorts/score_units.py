"""Shows a score in the units in which it was sent.

Runs, findings and comparisons hold a score's *quality*, from 0 (worst) to 1 (best), so that one test fits
every score. A person who sent a toxicity of 0.05 does not recognise its quality of 95%.
"""

import math

from fleetlens_analytics.cohorts.metrics import SCORE
from fleetlens_analytics.cohorts.selection import Answer
from fleetlens_core.settings import Settings


class ScoreUnit(Answer):
    """A score's own scale. A quality of 1 is `max` if `higher_is_better`, and otherwise `min`."""

    min: float = 0
    max: float = 1
    higher_is_better: bool = True

    @property
    def is_quality(self) -> bool:
        """True if the score and its quality are the same number. It is then shown as a percentage."""
        return (self.min, self.max, self.higher_is_better) == (0, 1, True)

    @property
    def description(self) -> str:
        scale = "0% to 100%" if self.is_quality else f"{self.min:g} to {self.max:g}"
        return f"{scale}, {'higher' if self.higher_is_better else 'lower'} is better"

    def value(self, quality: float) -> float:
        """Convert a mean quality. One that was adjusted for the mix of work can be just outside 0 to 1."""
        worst = self.min if self.higher_is_better else self.max
        return worst + self.change(min(max(0.0, quality), 1))

    def change(self, difference: float) -> float:
        """Convert a difference between two qualities."""
        return difference * (self.max - self.min) * (1 if self.higher_is_better else -1)

    def text(self, quality: float) -> str:
        """Return a mean quality as text, such as `86%`, or `0.05` for toxicity, or `4.2` for stars."""
        value = self.value(quality)
        return f"{value:.1%}".replace(".0%", "%") if self.is_quality else self.number(value)

    def change_text(self, difference: float) -> str:
        """Return a difference between two qualities as text, such as `-26.0 pts` or `+0.35`."""
        if self.is_quality:
            return f"{difference * 100:+z.1f} pts"
        return self.number(self.change(difference), "+")

    def number(self, value: float, sign: str = "") -> str:
        """Format a number that is already in the score's own units, to about a thousandth of the scale."""
        decimals = max(0, 3 - round(math.log10(self.max - self.min)))
        text = f"{value:{sign}z,.{decimals}f}"
        return text.rstrip("0").removesuffix(".") if decimals else text


def score_unit(metric: str, settings: Settings) -> ScoreUnit | None:
    """Return the scale of a metric such as `score:toxicity`, or None if the metric is not a score."""
    if not metric.startswith(SCORE):
        return None
    name = metric.removeprefix(SCORE)
    scale = settings.scores.get(name)
    # A judge's "yes" is always 1, and always good.
    if scale is None or any(judge.name == name for judge in settings.judges):
        return ScoreUnit()
    return ScoreUnit(min=scale.min, max=scale.max, higher_is_better=scale.higher_is_better)
