"""Made-up values for the slots of a prompt: names, and passages whose words are as common as in English."""

import random
from itertools import accumulate

_COMMON = "the of and to a in is that for it as with be on not you are or this by from at an can will"
_SYLLABLES = [a + b for a, b in zip("bcdfghjklmnprstv", "aeiouaeiouaeioua", strict=True)]
_WORDS = _COMMON.split() + [a + b + c for a in _SYLLABLES for b in _SYLLABLES for c in _SYLLABLES]
_ZIPF = list(accumulate(1 / rank for rank in range(1, len(_WORDS) + 1)))

TENANTS = ("Acme", "Globex", "Initech Labs", "Umbrella", "Hooli")
LANGUAGES = ("English", "French", "German")


def name(rng: random.Random) -> str:
    return " ".join("".join(rng.choices(_SYLLABLES, k=rng.randint(2, 4))).title() for _ in range(2))


def passage(rng: random.Random, sentences: int) -> str:
    words = (rng.choices(_WORDS, cum_weights=_ZIPF, k=rng.randint(5, 20)) for _ in range(sentences))
    return " ".join(" ".join(each).capitalize() + "." for each in words)
