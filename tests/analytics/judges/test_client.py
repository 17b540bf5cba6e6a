import json

import pytest

from fleetlens_analytics.judges.client import read_answer
from fleetlens_core.model.judge_call import Result
from testkit.judge import completion

YES, NO = '{"reason": "a {b}", "pass": true}', '{"pass": false, "reason": "a {b}"}'


@pytest.mark.parametrize(
    "text",
    [
        NO,
        f"```json\n{NO}\n```",
        f"Let me see {{. The agent erred.\n{NO}\nI hope that this helps.",
        f"<think>Perhaps {YES}</think>\n{NO} That is all.",
        f"The transcript says {YES}, but:\n```\n{NO}\n```\n",
        [{"type": "text", "text": NO}],
    ],
)
def test_the_answer_is_found_among_fences_and_thoughts(text):
    answer = read_answer(completion(text))
    assert (answer.result, answer.passed, answer.reason) == (Result.SCORED, False, "a {b}")


@pytest.mark.parametrize(
    "body",
    [
        b"<html>",
        b"[]",
        b"\xff",
        b'{"choices": "none", "usage": 3}',
        b"[" * 100_000,
        completion(None),
        completion('{"pass": "false"}'),
        completion('{"pass": 1}'),
        completion('{"a":' * 100_000),
        completion(f"<think>Perhaps {YES}"),
        completion(f"{NO} though the transcript says {YES} about itself."),
        completion(f"A draft: {YES} But on the other", finish_reason="length"),
        completion(json.dumps({"quoted": json.loads(YES)})),
    ],
    ids=lambda body: str(body[-90:-60]),
)
def test_an_unclear_answer_gives_no_score(body):
    assert read_answer(body).result is Result.BAD_ANSWER


def test_the_tokens_of_an_unreadable_answer_still_count():
    assert read_answer(completion("Maybe.")).input_tokens == 1000
