"""Runs the LangGraph recipe on a scripted model: stuck and converging runs at once, in threads and in tasks.

    play.py API_URL OTLP_URL TOKEN up|killed|hanging

It prints how each run ended, and which threads opened a connection, as JSON.
"""

import asyncio
import json
import logging
import os
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from urllib.request import Request, urlopen

from langchain_core.language_models import SimpleChatModel
from openinference.instrumentation.langchain import get_current_span
from opentelemetry import trace
from stop_langgraph import set_up, writer_and_critic

from fleetlens_guard import RunStopped

API, OTLP, TOKEN, SERVER = sys.argv[1:]

DRAFT = (
    "From the first of March the team plan costs twelve euros a month. It now includes shared folders, longer"
    " history and priority support. Existing customers keep their price until their contract renews, and can"
    " switch at any time from the billing page. We think that this is a {} offer."
)
WORDS = ["fair", "good", "fine", "solid", "sound", "great", "strong", "decent", "clear", "simple"]
OBJECTION = "REJECTED. The announcement does not explain why the price changes, and the tone is too formal."
POINTS = [
    ("Name the date on which invoices change.", "Invoices change on the fifth of April."),
    ("Say whether students still get their discount.", "Students keep their discount of one half."),
    ("Add a way to contact somebody with questions.", "Write to our helpdesk with any question."),
    ("Mention what happens to unused credits.", "Unused credits carry over in full."),
]

connecting, guard_has_tried, stuck_runs_ended = set(), threading.Event(), threading.Event()


def note_connection(event, _):
    if event == "socket.connect":
        connecting.add(name := threading.current_thread().name)
        if name == "fleetlens-guard" and SERVER == "hanging":
            guard_has_tried.set()


class Script(SimpleChatModel):
    stuck: bool
    rounds: int = 0
    rounds_after_verdict: int = 0
    trace_id: str = ""

    @property
    def _llm_type(self):
        return "scripted"

    def _call(self, messages, *_, **__):
        if "Review" in messages[0].content:
            if self.stuck:
                return OBJECTION
            return "APPROVED" if self.rounds > len(POINTS) else f"REJECTED. {POINTS[self.rounds - 1][0]}"
        self.rounds += 1
        self.trace_id = trace.format_trace_id(get_current_span().get_span_context().trace_id)
        if SERVER == "up":
            self.rounds_after_verdict += self.verdict_is_stop()
            time.sleep(1)
            if not self.stuck and self.rounds == len(POINTS):
                stuck_runs_ended.wait()  # so this run is still open, and checks again, after their stop
        else:
            guard_has_tried.wait()
        if self.stuck:
            return DRAFT.format(f"{WORDS[self.rounds % 10]} and {WORDS[self.rounds // 10]}")
        return " ".join([DRAFT.format("fair"), *(fix for _, fix in POINTS[: self.rounds - 1])])

    def verdict_is_stop(self):
        url = f"{API}/api/v1/runs/{self.trace_id}/verdict"
        with urlopen(Request(url, headers={"Authorization": f"Bearer {TOKEN}"})) as reply:
            return json.load(reply)["stop"]


async def play(stuck, in_thread):
    model = Script(stuck=stuck)
    graph = writer_and_critic(model, guard)
    arguments = {"task": "Announce the new price of the team plan."}, {"recursion_limit": 100}
    try:
        await (asyncio.to_thread(graph.invoke, *arguments) if in_thread else graph.ainvoke(*arguments))
        stop = None
    except RunStopped as stopped:
        stop = [stopped.trace_id, stopped.reason]
    return {"stop": stop, **model.model_dump(include={"rounds", "rounds_after_verdict", "trace_id"})}


async def main():
    asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(8))
    converging = asyncio.gather(play(False, True), play(False, False))
    stuck = await asyncio.gather(play(True, True), play(True, False))
    stuck_runs_ended.set()
    return {"stuck": stuck, "converging": await converging, "connecting": sorted(connecting)}


logging.basicConfig(format="%(name)s: %(message)s")
logging.getLogger("fleetlens_guard").addFilter(lambda _: guard_has_tried.set() or True)
sys.addaudithook(note_connection)
guard = set_up(API, OTLP, TOKEN)
print(json.dumps(asyncio.run(main())), flush=True)
if SERVER != "up":
    os._exit(0)  # the exporter would go on retrying
