"""Runs for a judge to read, and the pipeline with the judges' job in it."""

import json

from fleetlens_analytics.judges.job import Judges
from fleetlens_collector.redaction import Redactor
from testkit.traces import START, Trace


def asked(text):
    messages = [{"role": "user", "parts": [{"type": "text", "content": text}]}]
    return {"gen_ai.input.messages": json.dumps(messages)}


def answered(text="Four.", *, question="What is 2 + 2?", version="v1", at=START, task=None):
    root = {"gen_ai.prompt.version": version, "task.id": task}
    return Trace(at=at).llm(text=text, attributes=asked(question)).root(root)


def add_judges(fleet):
    """Add the job, which a simulation leaves out because it sends. Call this again after a restart."""
    job = Judges(fleet.settings, fleet.store)
    job.redact = Redactor(fleet.settings).scores
    fleet.simulation.jobs.insert(1, job)
    return fleet


def close_and_judge(fleet, *traces):
    fleet.send(*traces)
    fleet.advance(fleet.settings.sampling.settle.total_seconds() + 5)
    fleet.advance(20)
