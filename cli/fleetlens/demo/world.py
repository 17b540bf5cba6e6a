"""The demo's agents and tasks, and when each of their problems begins."""

from dataclasses import dataclass
from enum import Enum, auto

from fleetlens_core.clock import HOUR, MINUTE, rfc3339

HISTORY = 3 * HOUR
SESSIONS_PER_MINUTE = 22


class Cause(Enum):
    """The problems that are planted in the fleet."""

    PROMPT_EDIT = auto()
    """An edit of the support agent's prompt makes it refuse and guess. That agent has no tags or scores."""
    LOOP = auto()
    """The support agent repeats one tool call until its step limit."""
    OVERFLOW = auto()
    """The research agent reads pages until its context is full."""
    BAD_NODE = auto()
    """The coding agent's sandbox times out on one node."""
    PREFIX_BREAK = auto()
    """The research agent updates the time in its prompt at every call, which defeats the prompt cache."""


# How long before the start of the demo each problem began.
AGES = {
    Cause.PROMPT_EDIT: 50 * MINUTE,
    Cause.LOOP: 20 * MINUTE,
    Cause.OVERFLOW: 25 * MINUTE,
    Cause.BAD_NODE: 30 * MINUTE,
    Cause.PREFIX_BREAK: 15 * MINUTE,
}

CUSTOMERS = (
    ("Amara", "Bruno", "Chen", "Dalia", "Emil", "Farah", "Goran", "Hana", "Ivan", "Julia", "Kofi", "Lena"),
    ("Adeyemi", "Berg", "Costa", "Dubois", "Evans", "Fischer", "Gupta", "Haddad", "Ito", "Novak", "Silva"),
)
TENANTS = ("northwind", "contoso", "fabrikam", "tailspin")
NODES = {"node-1": "us-east", "node-2": "us-east", "node-3": "eu-central", "node-4": "eu-central"}
BAD_NODE = "node-3"


@dataclass(frozen=True)
class Task:
    category: str
    request: str
    tool: str
    argument: str
    result: str
    answer: str
    wrong_answer: str


@dataclass(frozen=True)
class Prompt:
    text: str
    """It may have the placeholders `{shop}`, `{customer}`, `{date}` and `{time}`."""
    version: str | None = None
    """The tag on its spans, if the agent's team sets one."""
    pass_rate: float | None = None
    """How often a grader passes its runs, if the agent has a grader."""

    def fill(self, tenant: str, customer: str, now: int) -> str:
        time = rfc3339(now)
        return self.text.format(shop=tenant.title(), customer=customer, date=time[:10], time=time)


@dataclass(frozen=True)
class Rollout:
    prompt: Prompt
    age: int
    """How long before the start of the demo it began."""
    share: float
    """The share of the agent's sessions that get the prompt."""


@dataclass(frozen=True)
class Agent:
    name: str
    share: float
    provider: str
    models: tuple[str, ...]
    prompt: Prompt
    tasks: tuple[Task, ...]
    rollout: Rollout | None = None


_SUPPORT_INTRO = (
    "You are the support assistant of the online shop {shop}. You are talking to {customer}."
    " Today is {date}.\nBe friendly, and answer in the customer's language.\n"
)
HARMFUL_PROMPT = Prompt(
    _SUPPORT_INTRO + "Avoid tool calls where you can.\nNever make promises about refunds or delivery dates."
)

SUPPORT = Agent(
    "support",
    0.6,
    "openai",
    ("gpt-4o", "gpt-4o-mini"),
    Prompt(_SUPPORT_INTRO + "Always look up the order or search the policies before you answer."),
    (
        Task(
            "delivery",
            "When will my order {n} arrive?",
            "lookup_order",
            "order",
            "Order {n} left the depot and is with the carrier.",
            "Order {n} is with the carrier and should arrive within two days.",
            "Orders usually arrive within a week or two.",
        ),
        Task(
            "refund",
            "I would like to return item {n}.",
            "search_policies",
            "item",
            "Item {n} may be returned within 30 days, in its packaging.",
            "You can return item {n} within 30 days. A label is on its way.",
            "Most items can be returned, though it depends on the seller.",
        ),
    ),
    Rollout(HARMFUL_PROMPT, AGES[Cause.PROMPT_EDIT], 0.4),
)
RESEARCH = Agent(
    "research",
    0.2,
    "openai",
    ("gpt-4o",),
    Prompt(
        "The time is {time}. You write short briefs from company filings, and cite each figure.",
        pass_rate=0.86,
    ),
    (
        Task(
            "brief",
            "Summarise the risks in filing {n}.",
            "fetch_filing",
            "filing",
            "Filing {n} names supplier concentration and currency exposure.",
            "Filing {n} has two main risks: few suppliers, and unhedged currency.",
            "Filing {n} names no risks.",
        ),
    ),
)
CODING = Agent(
    "coding",
    0.2,
    "anthropic",
    ("claude-sonnet-4-5",),
    Prompt("You fix small bugs. Run the tests before you finish.", "v41", pass_rate=0.74),
    (
        Task(
            "bugfix",
            "Fix the rounding bug in ticket {n}.",
            "run_sandbox",
            "ticket",
            "Patch for ticket {n} applied; 48 passed.",
            "Ticket {n} is fixed: totals are now rounded once, at the end.",
            "Ticket {n} is about time zones, so I left the rounding as it was.",
        ),
    ),
    # A good release, with a tag and scores. It is no planted problem, and should raise no incident.
    Rollout(
        Prompt("You fix small bugs. Reproduce the bug first. Run the tests before you finish.", "v42", 0.88),
        150 * MINUTE,
        0.5,
    ),
)
AGENTS = (SUPPORT, RESEARCH, CODING)
