import json
import random
import struct

import pytest

from fleetlens_analytics.detectors.repeated import input_index, split_leak
from fleetlens_collector.digests import Digester
from fleetlens_core.model.digest import Digest
from fleetlens_core.queries.summaries.labelled_runs import LabelledRun
from fleetlens_core.settings import Settings
from testkit.api import api_client
from testkit.traces import Trace

pytestmark = pytest.mark.jobs("tracker", "repeated_work")

RNG = random.Random(1)


def prose(words):
    return " ".join("".join(RNG.choices("abcdefghijklmnopqrstuvwxyz", k=7)) for _ in range(words))


def rollout(fleet, split, task_id=None, text=None):
    asked = text and json.dumps([{"role": "user", "parts": [{"type": "text", "content": text}]}])
    trace = Trace("solver", at=fleet.clock.now() + RNG.randrange(1000) + (split != "train") * 10**6)
    trace.llm(attributes={"gen_ai.input.messages": asked})
    return trace.root({"dataset.split": split, "task.id": task_id})


def settle(fleet, *traces):
    fleet.send(*traces)
    fleet.advance(80, every=40)
    return {finding.trace_id: finding for finding in fleet.findings("split_leak")}


@pytest.mark.jobs("tracker", "repeated_work", "incidents")
def test_a_task_id_or_an_input_under_two_splits_is_a_leak_even_across_a_restart(fleet):
    template, exact, edited, inner = prose(60), prose(30), prose(80), prose(60)
    train = [
        rollout(fleet, "train", "t-1"),
        rollout(fleet, "train", "a", exact),
        rollout(fleet, "train", "b", edited),
        rollout(fleet, "train", "c", f"{template} {inner}"),
        rollout(fleet, "train", "0", prose(20)),
        *(rollout(fleet, "train", f"d{n}", f"{template} {prose(60)}") for n in range(5)),
    ]
    assert settle(fleet, *train) == {}
    fleet.restart()
    test = [
        rollout(fleet, "test", "t-1"),
        rollout(fleet, "test", "x", exact),
        rollout(fleet, "test", "y", f"Please: {edited[8:]}"),
        rollout(fleet, "test", "z", f"{template} {inner} thanks"),
        rollout(fleet, "test", "0", prose(20)),
    ]
    found = settle(fleet, *test)
    matches = ["task_id", "same_input", "similar_input", "similar_input", "task_id_only"]
    assert {i: (f.evidence["match"], f.evidence["other_trace_id"]) for i, f in found.items()} == {
        leaked.id: (match, first.id) for leaked, match, first in zip(test, matches, train, strict=False)
    }
    assert "heuristic" in found[test[2].id].summary
    assert fleet.run(test[0]).finding_kinds == ["split_leak"]
    incidents = api_client(fleet).get("/api/v1/incidents").json()["items"]
    assert [incident["kind"] for incident in incidents] == ["split_leak"]


def test_rollouts_of_one_split_a_shared_template_and_a_fixed_prompt_are_not_a_leak(fleet):
    long, fixed = prose(300), "Solve the problem that is described in the workspace."
    traces = [rollout(fleet, split, "t-1", "What is 2 + 2?") for split in ("train", "train", "Train")]
    for number in range(40):
        split = ("train", "test")[number % 2]
        traces.append(rollout(fleet, split, None, f"{long} {prose(12)}"))
        traces.append(rollout(fleet, split, f"fixed-{number}", fixed))
    assert settle(fleet, *traces) == {}


def test_a_match_is_withdrawn_when_later_inputs_show_it_to_be_a_template(fleet):
    template = prose(42)
    first, second, *later = (rollout(fleet, s, None, f"{template} {prose(2)}") for s in ["train", "test"] * 2)
    assert list(settle(fleet, first, second)) == [second.id]
    assert settle(fleet, *later) == {}


def labelled_run(number, split, digest):
    details = {
        "split_leak": {"fingerprint": digest.fingerprint, "chars": digest.chars, "sketch": digest.sketch}
    }
    labels = {"dataset_split": split}
    return LabelledRun(
        trace_id=str(number),
        agent="",
        environment="",
        started_at=0,
        labels=labels,
        finding_kinds=[],
        details=details,
    )


def test_work_and_memory_are_bounded_and_a_flood_of_training_tasks_keeps_the_test_set(monkeypatch):
    compared, similarity = [], input_index.similarity
    monkeypatch.setattr(input_index, "similarity", lambda *pair: compared.append(1) or similarity(*pair))
    digest, template, splits = Digester(Settings()).text, prose(40), split_leak.SplitIndex(max_tasks=100)
    held_out = f"{template} {prose(40)}"
    splits.observe([labelled_run("held-out", "test", digest(held_out))])
    for batch in range(4):
        runs = [labelled_run((batch, n), "train", digest(f"{template} {prose(40)}")) for n in range(100)]
        assert splits.observe(runs) == []
    assert len(compared) <= 400 * 24
    [note] = splits.observe([labelled_run("late", "train", digest(f"{held_out} now"))])
    assert note.value["other_trace_id"] == "held-out"


def test_a_near_duplicate_is_found_after_every_word_has_become_common():
    rng, inputs = random.Random(2), input_index.InputIndex()

    def added(number, words):
        return inputs.add(Digest(fingerprint=number, chars=900, sketch=struct.pack(">48H", *sorted(words))))

    for number in range(3000):
        words = rng.sample(range(2000), 48)
        original = added(number, words)
    assert list(inputs.near_duplicates(added(-1, [*words[2:], 2001, 2002]))) == [original]
