import random

from tests.support.loops import calling, ever_confirmed, ever_flagged, judged, prose

TOPICS = [
    "tax",
    "fee",
    "levy",
    "duty",
    "rate",
    "charge",
    "toll",
    "dues",
    "tariff",
    "price",
    "cost",
    "amount",
    "sum",
    "bill",
]


def test_searches_that_draw_from_the_same_few_hits_are_suspected():
    rng, hits = random.Random(1), [prose(seed, 12) for seed in range(4)]
    calls = [("suche", {"q": f"dog {topic}"}, rng.sample(hits, 3)) for topic in TOPICS]
    (finding,) = judged(calling(calls)).findings
    assert (finding.evidence["pattern"], finding.confidence) == ("same_result", "low")


def test_made_up_tools_that_all_get_the_same_error_are_a_loop():
    names = [f"{verb}_{noun}" for verb in ("send", "make") for noun in TOPICS]
    calls = [
        (name, {"to": "the office"}, f"Error: {name} is not a valid tool, try mail or print")
        for name in names
    ]
    (finding,) = judged(calling(calls)).findings
    assert finding.summary == "28 tool calls in a row got much the same error."
    assert finding.confidence == "high"


def searches_with_a_ticket_number():
    return [
        (
            "sousuo",
            {"q": f"星河科技{topic}2025"},
            f"未找到与星河科技{topic}2025相关的结果, 流水号 {7100 + at}",
        )
        for at, topic in enumerate(
            [
                "碳排放",
                "温室气体",
                "环境报告",
                "碳足迹",
                "减排",
                "能耗",
                "绿电",
                "废水",
                "废气",
                "披露",
                "核查",
                "目标",
            ]
        )
    ]


def test_a_number_that_changes_in_each_result_does_not_hide_a_loop_and_news_withdraws_it():
    calls = searches_with_a_ticket_number()
    assert judged(calling(calls)).details["loop"]["looping"]
    assert not judged(calling([*calls, ("sousuo", {"q": "年报"}, prose(1, 30))])).findings


def test_a_counter_and_a_batch_of_ids_raise_nothing():
    counter = [
        ("count", {"of": "rows left"}, f"The queue for table orders has {n} rows left") for n in range(30)
    ]
    batch = [
        ("order", {"id": f"A{n}"}, f"Order A{n} was shipped by post, and weighs {n} kg") for n in range(30)
    ]
    assert not ever_flagged(calling(counter))
    assert not ever_flagged(calling(batch))


def test_a_check_that_keeps_failing_while_the_shell_moves_on_is_not_confirmed():
    calls = []
    for at in range(9):
        calls += [
            ("bash", {"command": "./check.sh"}, "result: FAIL expected 200 got 401 in the login flow"),
            ("bash", {"command": "git bisect bad"}, f"Bisecting: {512 >> at} left. {prose(at, 6)}"),
        ]
    assert not ever_confirmed(calling(calls))
