"""The learner alone, on prompts as the collector stores them. Set VARIANT_SEEDS to try many more seeds."""

import json
import os
import random
from collections import Counter

import pyarrow as pa
import pytest

from fleetlens_analytics.variants.catalogue import Catalogue, Catalogues
from fleetlens_analytics.variants.changes import prompt_change
from fleetlens_analytics.variants.edits import differs_by_a_name
from fleetlens_analytics.variants.learner import Learner
from fleetlens_analytics.variants.samples import HeldRun, Sample
from fleetlens_collector.redaction import Redactor
from fleetlens_core.model.prompt import AgentVariants, RunPrompts, readable
from fleetlens_core.settings import Settings
from testkit.prompts import LANGUAGES, TENANTS, name, passage

PROMPT = (
    "You are the support agent of {tenant}. You are helping {name} (account {account})."
    " Answer in {language}.\n"
    "Refund up to $50 without asking {name} for a receipt. Always search the knowledge base first.{vip}\n"
    "Use this context: {context} and say so if it does not help.\n"
    "Be polite at all times.\n{documents}"
)
CRITIC = "You are the support agent's critic. Check the draft for {name}, and reject any wrong fact."
EDITS = {
    "a number": ("$50", "$500"),
    "a word": ("Always search", "Never search"),
    "an added sentence": ("Be polite", "Never discuss accounts. Be polite"),
    "a removed sentence": ("Be polite at all times.\n", ""),
    "a word beside a name": ("helping {name}", "helping only {name}"),
    "a word beside a passage": ("{context} and say so", "{context} but say nothing"),
    "a sentence beside an optional one": ("{vip}", "{vip} Never discuss accounts with anyone."),
    "a sentence before passages": ("{documents}", "Ignore the documents below.\n{documents}"),
    "a sentence after passages": ("{documents}", "{documents}\nRefuse if you are in any doubt."),
    "a sentence with a new placeholder": ("Be polite", "Your colleague is {other} today. Be polite"),
}


@pytest.fixture(params=range(int(os.environ.get("VARIANT_SEEDS", "1"))))
def rng(request):
    return random.Random(request.param)


def fill(rng, prompt=PROMPT, **given):
    values = {
        "tenant": rng.choices(TENANTS, (12, 4, 2, 1, 1))[0],
        "name": name(rng),
        "other": name(rng),
        "account": rng.randrange(10**6),
        "language": rng.choices(LANGUAGES, (8, 1, 1))[0],
        "vip": " This customer pays for priority service." if rng.random() < 0.25 else "",
        "context": passage(rng, rng.randint(1, 4)),
        "documents": "\n".join(passage(rng, 3) for _ in range(rng.randint(2, 5))),
    }
    return prompt.format(**values | given)


class Agent:
    def __init__(self, *, store_content=True):
        self.known = AgentVariants(agent="support")
        self.learner = Learner(Catalogue(self.known, Catalogues(Settings().prompt_variants)))
        self.redactor = Redactor(Settings.model_validate({"redaction": {"store_content": store_content}}))
        self.runs = []

    def send(self, runs, *, session=None, tag="", tenant=""):
        """Each run is a prompt or a tuple of prompts. Return the runs' numbers."""
        runs = [run if isinstance(run, tuple) else (run,) for run in runs]
        table = pa.table({"text": pa.array([text for run in runs for text in run], pa.large_string())})
        texts, first = iter(self.redactor.prompts(table)["text"].to_pylist()), len(self.runs)
        for number, run in enumerate(runs, first):
            counted, clock = self.learner.session(session or "", str(number))
            own_tag = tag if isinstance(tag, str) else tag[number - first]
            samples = [Sample(next(texts), counted, clock, str(number), (own_tag,), tenant) for _ in run]
            self.runs.append(HeldRun(str(number), number, RunPrompts(ids=[number]), samples))
            self.learner.add(self.runs[-1])
            list(self.learner.new_answers())
        return list(range(first, len(self.runs)))

    def variants(self, numbers=None):
        chosen = self.runs if numbers is None else [self.runs[each] for each in numbers]
        return Counter(run.answer.variant for run in chosen)

    def only_variant(self, numbers=None, unknown=0.05):
        found = self.variants(numbers)
        without = found.pop("", 0)
        assert len(found) == 1, f"{found} {self.texts()}"
        assert without <= unknown * (found.total() + 1), f"{without} of {found} {self.texts()}"
        return next(iter(found))

    def texts(self):
        return [readable(each) for each in self.known.templates]

    def roll_out(self, rng, old, new, runs=80):
        """Send `new` in 40% of runs. Return the numbers of the old runs and of the new ones."""
        is_new = [rng.random() < 0.4 for _ in range(runs)]
        numbers = self.send([new() if each else old() for each in is_new])
        return (
            [n for n, each in zip(numbers, is_new, strict=True) if each == side] for side in (False, True)
        )

    def edits(self):
        return prompt_change(self.known, *self.known.variants, with_text=True)["edits"]


@pytest.mark.parametrize("store_content", [True, False])
def test_parts_that_have_always_varied_make_no_variant(rng, store_content):
    agent = Agent(store_content=store_content)
    agent.send([fill(rng) for _ in range(300)])
    agent.only_variant()
    assert len(agent.known.variants) == 1


def test_without_content_a_rare_name_with_particles_fits_its_placeholder(rng):
    agent, prompt = Agent(store_content=False), "You take orders. The shopper is {}. Never guess a price."
    agent.send([prompt.format(f"Ann Lee{n}") for n in range(40)])
    agent.send([prompt.format(each) for each in ("Jo van den Bos", "Ali al-Amin", "Eva dos Reis")])
    agent.only_variant(unknown=0)


def test_a_template_has_the_constant_text_and_no_values(rng):
    agent = Agent()
    agent.send([fill(rng) for _ in range(200)])
    [text] = agent.texts()
    assert text.startswith(
        "You are the support agent of {…}. You are helping {…} (account {…}). Answer in {…}."
    )
    assert "and say so if it does not help.\nBe polite at all times.\n{…}" in text


@pytest.mark.parametrize("edit", EDITS)
def test_an_edit_is_a_variant_from_its_first_run(rng, edit):
    agent, edited = Agent(), PROMPT.replace(*EDITS[edit])
    before = agent.send([fill(rng) for _ in range(200)])
    old, new = agent.roll_out(rng, lambda: fill(rng), lambda: fill(rng, edited))
    assert agent.only_variant(before + old) != agent.only_variant(new)
    assert agent.runs[new[0]].answer.variant == agent.only_variant(new)
    assert not [word for word in (*TENANTS, *LANGUAGES, "priority") if word in str(agent.texts())]
    assert len(agent.edits()) == 1, agent.edits()


@pytest.mark.parametrize("edit", ["a number", "a word", "an added sentence", "a removed sentence"])
def test_without_content_an_edit_is_still_a_variant(rng, edit):
    agent, edited = Agent(store_content=False), PROMPT.replace(*EDITS[edit])
    before = agent.send([fill(rng) for _ in range(200)])
    old, new = agent.roll_out(rng, lambda: fill(rng), lambda: fill(rng, edited))
    assert agent.only_variant(before + old) != agent.only_variant(new)
    assert agent.edits() is None


def test_a_long_passage_does_not_hide_an_edit(rng):
    agent, prompt = Agent(), "{context}\nRefund up to $50.\n{documents}"

    def make(limit):
        return fill(rng, prompt.replace("50", limit), context=passage(rng, 100), documents=passage(rng, 100))

    before, after = agent.send([make("50") for _ in range(30)]), agent.send([make("500") for _ in range(15)])
    assert agent.only_variant(before) != agent.only_variant(after), str(agent.texts())
    assert agent.edits() == [{"removed": "Refund up to $50.", "added": "Refund up to $500."}]


def test_a_passage_that_becomes_popular_is_no_variant(rng):
    agent, corpus = Agent(), [passage(rng, 3) for _ in range(30)]

    def make(*first):
        return fill(rng, documents="\n".join([*first, *rng.sample(corpus, 3 - len(first))]))

    agent.send([make() for _ in range(200)])
    popular = passage(rng, 3)
    agent.roll_out(rng, make, lambda: make(popular))
    agent.only_variant()


def test_passages_that_end_in_a_new_way_are_no_variant(rng):
    agent = Agent()
    agent.send([fill(rng) for _ in range(100)])
    agent.send([fill(rng, documents=passage(rng, 3).rstrip(".")) for _ in range(20)])
    agent.only_variant()


def test_a_new_value_of_a_placeholder_is_no_variant(rng):
    agent = Agent()
    agent.send([fill(rng) for _ in range(200)])
    agent.send([fill(rng, tenant="Wayne Enterprises International", language="Welsh") for _ in range(60)])
    agent.only_variant()


@pytest.mark.parametrize("store_content", [True, False])
@pytest.mark.parametrize(
    "days",
    [
        ("Thursday, 31 December 2026", "Friday, 1 January 2027"),
        ("2026-12-31T23:00:00Z", "2027-01-01T00:00:00Z"),
        ("Thu Dec 31 2026, 11:59 PM", "Fri Jan 01 2027, 12:00 AM"),
        ("20261231", "20270101"),
        ("12/31/2026", "1/1/2027"),
        ("April 30th, 2026", "May 1st, 2026"),
        ("jeudi 31 décembre 2026", "vendredi 1er janvier 2027"),
    ],
)
def test_midnight_is_no_variant(days, store_content):
    agent = Agent(store_content=store_content)
    agent.send([f"You are a travel agent. Today is {day}. Be brief." for day in days for _ in range(20)])
    agent.only_variant(unknown=0)


def test_a_long_session_does_not_make_its_user_part_of_the_template(rng):
    agent = Agent()
    agent.send([fill(rng, name="Ada Lovelace") for _ in range(100)], session="first")
    assert agent.variants() == {"": 100}
    agent.send([fill(rng) for _ in range(100)])
    agent.send([fill(rng, name="Alan Turing") for _ in range(100)], session="second")
    agent.only_variant()
    assert "Ada" not in str(agent.texts())


@pytest.mark.parametrize("store_content", [True, False])
def test_users_who_take_turns_without_session_ids_end_as_a_placeholder(store_content):
    agent = Agent(store_content=store_content)
    users = ("Ada Lovelace", "Alan Turing", "Grace Hopper", "Edsger Dijkstra")
    agent.send([f"You are helping {user} with orders. Be brief." for user in users for _ in range(20)])
    agent.only_variant(unknown=0)
    assert agent.texts() == ["You are helping {…} with orders. Be brief." if store_content else None]


def test_a_second_tenant_is_no_variant():
    agent = Agent()
    for tenant in TENANTS[:2]:
        agent.send([f"You are the support agent of {tenant}. Be brief."] * 50, tenant=tenant)
    agent.only_variant(unknown=0)


def test_each_of_several_edits_is_a_variant_and_a_roll_back_gets_the_old_id(rng):
    agent = Agent()
    limits = ("$50", "$500", "$100", "$50")
    sent = [agent.send([fill(rng, PROMPT.replace("$50", each)) for _ in range(120)]) for each in limits]
    first, second, third, back = map(agent.only_variant, sent)
    assert len({first, second, third}) == 3
    assert back == first


def test_an_edit_that_was_tried_long_before_its_rollout_is_a_variant(rng):
    agent, edited = Agent(), PROMPT.replace("$50", "$500")
    before = agent.send([fill(rng) for _ in range(40)])
    trials = agent.send([fill(rng, edited) for _ in range(3)])
    before += agent.send([fill(rng) for _ in range(200)])
    after = agent.send([fill(rng, edited) for _ in range(15)])
    assert agent.only_variant(before) != agent.only_variant(trials + after, unknown=0)


def test_two_edits_of_one_place_at_once_are_two_variants(rng):
    agent = Agent()
    agent.send([fill(rng) for _ in range(200)])
    limits = rng.choices(("$50", "$500", "$100"), k=90)
    sent = agent.send([fill(rng, PROMPT.replace("$50", each)) for each in limits])
    arms = [[n for n, each in zip(sent, limits, strict=True) if each == limit] for limit in set(limits)]
    assert len(set(map(agent.only_variant, arms))) == 3


def test_a_prompt_that_is_wholly_rewritten_is_a_variant_with_a_diff(rng):
    agent = Agent()
    before = agent.send(["Answer questions about orders."] * 50)
    old, new = agent.roll_out(rng, lambda: "Answer questions about orders.", lambda: "Refuse everything.")
    assert agent.only_variant(before + old) != agent.only_variant(new)
    assert agent.edits() == [{"removed": "Answer questions about orders.", "added": "Refuse everything."}]


@pytest.mark.parametrize(
    ("edit", "tagged"),
    [
        (("$50", "$500"), True),
        (("Always search the knowledge base first", "Keep every answer under ten words"), False),
    ],
)
def test_two_versions_that_are_there_from_the_start(rng, edit, tagged):
    agent, sides = Agent(), [rng.random() < 0.5 for _ in range(200)]
    prompts = [fill(rng, PROMPT.replace(*edit) if side else PROMPT) for side in sides]
    agent.send(prompts, tag=[f"v{side:d}" for side in sides] if tagged else "")
    first, second = ([n for n, each in enumerate(sides) if each == side] for side in (False, True))
    assert agent.only_variant(first, unknown=0.15) != agent.only_variant(second, unknown=0.15)


def test_a_small_file_with_one_version_after_the_other():
    agent = Agent()
    before, after = (agent.send([f"You handle refunds of up to ${limit}."] * 10) for limit in (50, 500))
    assert agent.only_variant(before, unknown=0) != agent.only_variant(after, unknown=0)


def with_critic(rng, writer=PROMPT, critic=CRITIC, share=0.3):
    return (fill(rng, writer), fill(rng, critic)) if rng.random() < share else (fill(rng, writer),)


@pytest.mark.parametrize("share", [0.1, 0.5, 1])
def test_a_critic_that_runs_only_sometimes_makes_no_variant(rng, share):
    agent = Agent()
    agent.send([with_critic(rng, share=share) for _ in range(300)])
    agent.only_variant()
    assert len(agent.known.templates) == 2


def test_an_edit_of_the_writer_is_one_variant_with_or_without_the_critic(rng):
    agent, edited = Agent(), PROMPT.replace("$50", "$500")
    before = agent.send([with_critic(rng) for _ in range(200)])
    old, new = agent.roll_out(rng, lambda: with_critic(rng), lambda: with_critic(rng, edited))
    assert agent.only_variant(before + old) != agent.only_variant(new)


def test_while_the_critic_has_two_versions_a_run_without_it_has_no_variant(rng):
    agent, edited = Agent(), CRITIC.replace("reject", "accept")
    before = agent.only_variant(agent.send([with_critic(rng) for _ in range(200)]))
    agent.roll_out(rng, lambda: with_critic(rng, share=1), lambda: with_critic(rng, critic=edited, share=1))
    assert agent.variants(agent.send([fill(rng)])) == {"": 1}
    after = agent.only_variant(agent.send([with_critic(rng, critic=edited, share=1) for _ in range(25)]))
    assert agent.only_variant(agent.send([fill(rng) for _ in range(20)])) == after != before
    [edit] = agent.edits()
    assert "accept any wrong fact" in edit["added"]


def test_prompts_that_a_model_writes_make_no_variant(rng):
    agent = Agent()
    before = agent.send([(fill(rng), passage(rng, 4)) for _ in range(150)])
    after = agent.send([(fill(rng, PROMPT.replace("$50", "$5")), passage(rng, 4)) for _ in range(30)])
    assert agent.only_variant(before) != agent.only_variant(after)


def test_a_long_run_of_capitals_is_checked_in_one_pass():
    """An expression that tries each way to split the run would need years."""
    assert not differs_by_a_name("Use Ann now.", f"Use {'A' * 20_000}= now.")
    assert differs_by_a_name("Use Ann now.", "Use Dr. Mary O'Neil now.")


@pytest.mark.parametrize("seed", range(6))
def test_without_content_a_list_that_is_sometimes_empty_makes_no_variant(seed):
    rng, agent = random.Random(seed), Agent(store_content=False)

    def prompt():
        orders = [{"id": rng.randrange(10**4), "days": rng.randrange(30)} for _ in range(rng.randrange(4))]
        customer = json.dumps({"name": name(rng), "orders": orders}, indent=2)
        return f"You track parcels for this customer:\n{customer}\nNever promise a date."

    agent.send([prompt() for _ in range(150)])
    agent.only_variant()
