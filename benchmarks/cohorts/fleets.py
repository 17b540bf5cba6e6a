"""Simulated fleets, as frames of runs. Every seed has its own levels, shares and session sizes."""

from dataclasses import dataclass, field

import numpy as np
import polars as pl
from scipy.special import expit, logit

from fleetlens_core.clock import HOUR, SECOND
from fleetlens_core.model.prompt import PROMPT_VARIANT
from fleetlens_core.model.symptom import SYMPTOM, SYMPTOM_RATE, Symptom

START = 1_767_225_600 * SECOND
METRIC = "score:success"
SIZES = {"agent": 4, "model": 3, "region": 3, "task_category": 4, "tenant": 20}
SCENARIOS = {"rollout": 0.11, "corner": 0.17, "simpson": 0.06}  # the fall in the affected success rate
SYMPTOM_RATES = (0.0003, 0.06)  # of the rarest and the commonest symptom, in a typical session
SYMPTOM_SPREADS = {"agent": 0.8, "task_category": 0.6, "tenant": 0.5, "model": 0.2}  # in log odds
EDIT_EVERY_HOURS = 96  # for each agent


@dataclass
class Fleet:
    """Each session gets random dimension values. A run's success depends on them, its session and the
    hour."""

    seed: int
    rate: float = 70_000 / 18 / 3600
    cycle: float = 0.1
    """The amplitude of the daily cycle in quality, in log odds. The default is about 1.5 percentage
    points."""
    session_spread: float = 0.5
    sizes: dict[str, int] = field(default_factory=lambda: dict(SIZES))

    def __post_init__(self):
        rng = self.rng = np.random.default_rng(self.seed)
        self.level = rng.uniform(1.1, 1.9)
        self.session_runs = rng.uniform(2, 5)
        self.phase = rng.uniform(0, 2 * np.pi)
        spreads = {"agent": 0.3, "model": 0.2, "task_category": 0.5, "tenant": 0.25}
        self.effects = {
            name: rng.normal(0, spreads.get(name, 0.05), size) for name, size in self.sizes.items()
        }
        self.effects["task_category"][0] = 1.1  # the easy work
        self.interaction = rng.normal(0, 0.25, (self.sizes["agent"], self.sizes["task_category"]))
        self.shares = {name: rng.dirichlet(np.full(size, 6.0)) for name, size in self.sizes.items()}
        self.shares["tenant"] = 1 / np.arange(1, self.sizes["tenant"] + 1)
        self.shares["model"][:] = [0.32, *[0.68 / (self.sizes["model"] - 1)] * (self.sizes["model"] - 1)]
        self.shares["region"][:] = [0.25, *[0.75 / (self.sizes["region"] - 1)] * (self.sizes["region"] - 1)]
        self.made = 0

    def shift_mix(self):
        """Send a different mix of tasks, tenants and agents from now on."""
        for name in ("task_category", "tenant", "agent"):
            self.shares[name] = self.rng.dirichlet(np.full(self.sizes[name], 1.0)) + 0.01

    def runs(self, first_hour, hours, *, version=None, scenario=None):
        """Return the runs of these hours, with the columns that the scan takes and a column `healthy`.

        `healthy` is the probability of success without the scenario's fault. `version` is a function that
        chooses each session's prompt version from its start time in hours and a uniform random number.
        """
        rng = self.rng
        at = first_hour + hours * rng.random(rng.poisson(1.4 * self.rate * hours * 3600 / self.session_runs))
        at = at[rng.random(len(at)) < (1 + 0.4 * np.sin(2 * np.pi * at / 24)) / 1.4]
        drawn = {n: rng.choice(len(s), len(at), p=s / s.sum()) for n, s in self.shares.items()}
        draw = rng.random(len(at))
        versions = version(at, draw) if version else np.ones(len(at), int)
        if scenario == "rollout":
            versions = np.where(draw < 0.4, 2, 1)
        if scenario == "simpson":
            versions = np.where(draw < np.where(drawn["task_category"] == 0, 0.9, 0.04), 2, 1)
        hit = (drawn["model"] == 0) & (drawn["region"] == 0) if scenario == "corner" else versions == 2
        odds = self.level + sum(self.effects[name][values] for name, values in drawn.items())
        odds += self.interaction[drawn["agent"], drawn["task_category"]]
        odds += self.cycle * np.sin(2 * np.pi * at / 24 + self.phase)
        session = np.repeat(np.arange(len(at)), rng.geometric(1 / self.session_runs, len(at)))
        count = len(session)
        healthy = expit(odds[session] / np.sqrt(1 + np.pi * self.session_spread**2 / 8))
        loss = SCENARIOS.get(scenario, 0) * hit[session]
        success = (
            rng.random(count) < expit((odds + rng.normal(0, self.session_spread, len(at)))[session]) - loss
        )
        started = START + (at[session] * HOUR + rng.random(count) * 120 * SECOND).astype(np.int64)
        size = 0.3 * (drawn["task_category"] - drawn["model"])[session] + rng.normal(0, 0.3, len(at))[session]
        load = 0.1 * np.sin(2 * np.pi * at / 24)[session]
        seconds = np.exp(2.7 + size + load + rng.normal(0, 0.6, count)) * np.where(success, 1, 0.5)
        numbers = pl.DataFrame(
            {name: values[session] for name, values in {**drawn, "prompt_version": versions}.items()}
        )
        frame = numbers.select(
            pl.format("{}-{}", pl.lit(name), name).alias(f"dimension:{name}") for name in numbers.columns
        ).with_columns(
            pl.Series(METRIC, success.astype(float)),
            trace_id=pl.Series(self.made + np.arange(count)).cast(pl.String).str.zfill(32),
            session_id=pl.Series(self.made + session).cast(pl.String),
            started_at=started,
            ended_at=started + (seconds * SECOND).astype(np.int64),
            latency_seconds=seconds,
            tokens=np.exp(7 + size + 0.5 * rng.standard_t(4, count)),
            failure_rate=(rng.random(count) < expit(-2 - odds[session])).astype(float),
            healthy=healthy,
        )
        self.made += count
        return frame.sort("ended_at")

    def incident(self, scenario, clean_hours, bad_hours):
        """Return healthy hours followed by hours with the scenario's fault, sorted by the end of each run."""
        parts = self.runs(0, clean_hours), self.runs(clean_hours, bad_hours, scenario=scenario)
        return pl.concat(parts).sort("ended_at")


def cause(scenario):
    if scenario == "corner":
        return {"model": "model-0", "region": "region-0"}
    return {"prompt_version": "prompt_version-2"}


class Signals:
    """Adds what Fleetlens works out itself to a fleet's runs: symptoms and prompt variants. All are healthy.

    It has its own random numbers, so a seed's runs are otherwise the same with it and without it.
    """

    def __init__(self, fleet):
        self._rng = rng = np.random.default_rng([fleet.seed, 2])
        self._phase = fleet.phase
        rates = rng.permutation(np.geomspace(*SYMPTOM_RATES, len(Symptom)))
        self._levels = logit(rates)
        self._effects = {
            name: rng.normal(0, spread, (fleet.sizes[name], len(Symptom)))
            for name, spread in SYMPTOM_SPREADS.items()
        }
        self._edit_hours = rng.uniform(0, EDIT_EVERY_HOURS, fleet.sizes["agent"])

    def add(self, runs):
        """`runs` is a result of `Fleet.runs`, so it has whole sessions."""
        session = runs["session_id"].rank("dense").to_numpy().astype(int) - 1
        first = np.unique(session, return_index=True)[1]
        hours = (runs["started_at"].to_numpy()[first] - START) / HOUR
        values = {
            name: runs[f"dimension:{name}"].str.extract(r"(\d+)$").cast(int).to_numpy()[first]
            for name in self._effects
        }
        symptoms = self._symptoms(runs, session, hours, values)
        edits = pl.Series(self._edits(hours, values["agent"])[session])
        return runs.with_columns(
            *(pl.Series(SYMPTOM + name, symptoms[:, n]) for n, name in enumerate(Symptom)),
            pl.Series(SYMPTOM_RATE, symptoms.max(axis=1)),
            pl.format("{} {} {}", "dimension:agent", "dimension:prompt_version", edits).alias(
                f"dimension:{PROMPT_VARIANT}"
            ),
        )

    def _symptoms(self, runs, session, hours, values):
        """Return a column for each symptom. A session has a tendency to all symptoms, and to each one."""
        rng = self._rng
        odds = self._levels + sum(effects[values[name]] for name, effects in self._effects.items())
        odds += rng.normal(0, 0.7, (len(hours), 1)) + rng.normal(0, 1, odds.shape)
        odds -= 0.1 * np.sin(2 * np.pi * hours / 24 + self._phase)[:, None]
        odds = odds[session] + np.where(runs[METRIC].to_numpy(), -1, 0.5)[:, None]
        return (rng.random(odds.shape) < expit(odds)).astype(float)

    def _edits(self, hours, agents):
        """Return each session's count of untagged edits. An edit reaches 30% of sessions, and later all."""
        number, since = np.divmod(hours + self._edit_hours[agents], EDIT_EVERY_HOURS)
        waits = (number > 0) & (since < 4) & (self._rng.random(len(hours)) > 0.3)
        return (number - waits).astype(int)
