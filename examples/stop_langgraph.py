"""A LangGraph writer and critic that stop when Fleetlens says so.

    graph = writer_and_critic(your_chat_model, set_up(api_url, otlp_url, token))
    try:
        graph.invoke({"task": "Announce the new price."}, {"recursion_limit": 100})
    except RunStopped as stop:
        ...

It needs langgraph, openinference-instrumentation-langchain and opentelemetry-exporter-otlp-proto-http.
"""

from typing import TypedDict

from langchain_core.language_models import BaseChatModel
from langgraph.graph import END, START, StateGraph
from langgraph.graph.state import CompiledStateGraph
from openinference.instrumentation.langchain import LangChainInstrumentor
from opentelemetry import trace
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor

from fleetlens_guard import Guard

MAX_ROUNDS = 30


class State(TypedDict, total=False):
    task: str
    draft: str
    review: str
    rounds: int


def set_up(api_url: str, otlp_url: str, token: str) -> Guard:
    """The token needs the scopes `ingest` and `verdict`."""
    provider = TracerProvider(resource=Resource({"service.name": "copywriter"}))
    exporter = OTLPSpanExporter(f"{otlp_url}/v1/traces", headers={"Authorization": f"Bearer {token}"})
    provider.add_span_processor(BatchSpanProcessor(exporter, schedule_delay_millis=500))
    trace.set_tracer_provider(provider)
    LangChainInstrumentor().instrument()
    return Guard(api_url, token)


def writer_and_critic(model: BaseChatModel, guard: Guard) -> CompiledStateGraph:
    def writer(state: State) -> State:
        guard.check()
        prompt = state["task"]
        if "review" in state:
            prompt += f"\n\nYour last draft:\n{state['draft']}\n\nThe review:\n{state['review']}"
        draft = model.invoke([("system", "You write short announcements."), ("user", prompt)])
        return {"draft": draft.text, "rounds": state.get("rounds", 0) + 1}

    def critic(state: State) -> State:
        guard.check()
        review = model.invoke(
            [("system", "Review the draft. Say APPROVED if it is ready."), ("user", state["draft"])]
        )
        return {"review": review.text}

    def after_review(state: State) -> str:
        return END if "APPROVED" in state["review"] or state["rounds"] == MAX_ROUNDS else "writer"

    graph = StateGraph(State).add_node(writer).add_node(critic)
    graph.add_edge(START, "writer").add_edge("writer", "critic").add_conditional_edges("critic", after_review)
    return graph.compile(name="copywriter")
