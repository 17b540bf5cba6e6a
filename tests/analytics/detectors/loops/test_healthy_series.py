"""Long series that look like loops, and must not reach the confidence on which a harness stops a run."""

import json

import pytest

from fleetlens_core.clock import SECOND
from testkit.traces import Trace
from tests.support.loops import Chat, calling, ever_confirmed, judged, prose, say

VERDICT = '{"contains_pii": false, "entities": [], "action": "allow"}'
OUTAGE = "503 Service Unavailable"


def text(content):
    return {"type": "text", "content": content}


def user(*parts):
    return {"role": "user", "parts": list(parts)}


def image(item):
    return {"type": "image_url", "image_url": {"url": f"https://photos.test/{item}.jpg"}}


INPUTS = {
    "system prompt": lambda item: [{"role": "system", "parts": [text(prose(item))]}, user(text("Check it."))],
    "earlier message": lambda item: [user(text("Rules")), user(text(prose(item))), user(text("Check it."))],
    "image": lambda item: [user(text("Check it."), image(item))],
    "image alone": lambda item: [user(image(item))],
}


@pytest.mark.parametrize("place", INPUTS)
@pytest.mark.parametrize("items", [range(15), [0] * 15], ids=["different", "the same"])
def test_equal_verdicts_are_a_loop_only_if_the_whole_input_is_the_same(place, items):
    trace = Trace()
    for item in items:
        trace.llm(text=VERDICT, attributes={"gen_ai.input.messages": json.dumps(INPUTS[place](item))})
    assert ever_confirmed(trace) == (len(set(items)) == 1)


@pytest.mark.parametrize("answer", ["{}", "已保存", '{"overdue": false}'])
def test_a_batch_of_different_calls_may_be_longer_than_the_poll_budget(answer):
    trace = calling(("registrar", {"tel": 600_000 + 37 * item}, answer) for item in range(30))
    assert not ever_confirmed(trace, poll_budget=20)


def test_sections_that_each_get_a_good_score_are_not_revisions():
    trace, section = Trace(), "Begin."
    for number in range(14):
        task, section = f"Write the next section. The last one was: {section}", prose(number, 120)
        say(trace, "writer", section, task=task)
        say(trace, "editor", "Score: 9/10. A good section.", task=f"Rate this: {section}")
    assert not ever_confirmed(trace)


def test_a_summary_that_takes_in_new_text_each_round_is_not_stuck_on_its_checker():
    trace, summary = Trace(), prose(0, 100)
    for number in range(14):
        chunk = " ".join(f"chunk{number}word{n}" for n in range(80))
        task, summary = f"Summary: {summary}\nNew text: {chunk}", f"{summary} {chunk[:100]}"
        say(trace, "summariser", summary, task=task)
        say(trace, "checker", "The summary is faithful to the source text.", task=f"Check: {summary}")
    assert not ever_confirmed(trace)


def test_a_level_score_after_each_edit_is_no_proof():
    chat = Chat("Refactor the modules, and keep the linter happy.")
    for number in range(14):
        chat.calls("edit_file", {"path": f"m{number}.py", "new": prose(number, 6)}, "ok")
        chat.calls("lint", {"path": "src"}, "No issues. Score: 10")
    assert not ever_confirmed(chat.trace)


@pytest.mark.parametrize("after_a_model_call", [True, False])
@pytest.mark.parametrize("pause", [0, 1, 5])
def test_a_harness_that_retries_an_outage_is_looping_only_if_it_does_not_wait(after_a_model_call, pause):
    trace = Trace().llm() if after_a_model_call else Trace()
    for _ in range(12):
        trace.tool("fetch", {"id": 7}, error=OUTAGE, seconds=0.05)
        trace.now += pause * SECOND
    assert [each.confidence for each in judged(trace).findings] == ([] if pause else ["high"])


def test_saving_after_each_entry_is_no_proof_even_if_the_answers_are_not_understood():
    chat = Chat("Remplis ma feuille de temps.")
    for day in range(15):
        chat.calls("remplir", {"champ": f"jour {day}", "valeur": "sept heures"}, "Champ rempli.")
        chat.calls("valider", {"bouton": "Enregistrer"}, "Modifications prises en compte.")
    assert not ever_confirmed(chat.trace)


@pytest.mark.parametrize(("result", "confirmed"), [("1 passed in 0.3s", False), ("1 failed in 0.3s", True)])
def test_running_a_test_again_and_again_is_proof_only_if_it_fails(result, confirmed):
    assert ever_confirmed(calling([("bash", {"cmd": "pytest test_lock.py"}, result)] * 20)) == confirmed


def test_the_items_of_a_list_may_share_their_words():
    names = [f"{a} {b}" for b in ("Metals", "Freight", "Oils", "Paper") for a in prose(1, 6).split()]
    chat = Chat("Screen these suppliers: " + ", ".join(names))
    for name in names:
        chat.calls("search", {"q": name}, "No results")
    assert not ever_confirmed(chat.trace)
