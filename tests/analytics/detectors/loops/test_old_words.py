import random

from tests.support.loops import Chat, calling, ever_confirmed, ever_flagged, judged, prose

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


def test_sending_one_text_again_is_a_repeat_though_each_copy_gets_a_number():
    ticket = {"betreff": prose(1, 12)}
    calls = [
        ("melden", ticket, f"Vorgang HD-{580 + n} wurde angelegt und wartet auf Zuweisung") for n in range(12)
    ]
    assert judged(calling(calls)).details["loop"]["looping"]


def test_a_page_whose_clock_ticks_does_not_hide_clicks_that_keep_failing():
    calls = []
    for at, topic in enumerate(TOPICS):
        calls += [
            ("click", {"selector": f"#{topic}"}, f"Error: a dialog covers #{topic}, so it cannot be clicked"),
            ("snapshot", {"of": "page"}, f"{prose(1, 20)} logs out in {900 - at}"),
        ]
    assert judged(calling(calls)).details["loop"]["looping"]


def validated(complaints):
    chat = Chat("Lies die Adresse aus")
    for at, complaint in enumerate(complaints):
        chat.says(f"Hier ist die Adresse: Holzbau Egger, Dorfstrasse, Kitzbuehel, PLZ {TOPICS[at]}")
        chat.hears(complaint)
    return chat.trace


def test_a_validator_that_quotes_each_answer_in_the_same_complaint_is_suspected():
    same = [f"Feld plz: der Wert {topic} entspricht nicht dem Muster, bitte erneut" for topic in TOPICS]
    (finding,) = judged(validated(same)).findings
    assert (finding.evidence["pattern"], finding.confidence) == ("repeat", "low")
    assert not ever_flagged(validated([f"{topic}en {topic}los {topic}bar {topic}haft" for topic in TOPICS]))


def test_a_time_in_a_log_file_s_name_does_not_hide_an_error_that_stays():
    calls = []
    for at in range(12):
        log = f"logs/2025-11-12T10_{10 + at}_50_230Z-debug.log"
        calls += [
            ("edit_file", {"path": "a.ts", "text": prose(at, 8)}, "ok"),
            (
                "bash",
                {"command": "npm run build"},
                f"a.ts({80 + at},3): error TS2339: no property. See {log}",
            ),
        ]
    assert ever_confirmed(calling(calls))


def test_view_counts_do_not_hide_pages_that_link_to_each_other():
    calls = [
        ("oeffnen", {"seite": f"hilfe {n % 4}"}, f"{prose(n % 4, 20)} Aufrufe {700 + n}") for n in range(16)
    ]
    assert judged(calling(calls)).details["loop"]["looping"]


def test_a_countdown_in_an_outage_is_not_a_counter_that_moves_on():
    results = (f"429 Too Many Requests: the quota returns in {41_200 - 3 * n}" for n in range(12))
    assert judged(calling(("get_stock", {"site": "north"}, result) for result in results)).findings
