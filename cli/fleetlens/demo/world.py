"""The demo's agents and tasks, and when each of their problems begins."""

from dataclasses import dataclass

from fleetlens_core.clock import HOUR, MINUTE

HISTORY = 3 * HOUR
SESSIONS_PER_MINUTE = 22

# How long before the start of the demo each problem began.
ROLLOUT_AGE = 50 * MINUTE
LOOP_AGE = 20 * MINUTE
OVERFLOW_AGE = 25 * MINUTE
BAD_NODE_AGE = 30 * MINUTE
PREFIX_BREAK_AGE = 15 * MINUTE

ROLLOUT_SHARE = 0.4  # the share of sessions that get the new prompt
ROLLOUT_HARM = 0.25  # how much the new prompt lowers the pass rate
OLD_PROMPT, NEW_PROMPT = "v41", "v42"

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
    pass_rate: float


@dataclass(frozen=True)
class Agent:
    name: str
    share: float
    provider: str
    models: tuple[str, ...]
    instructions: str
    tasks: tuple[Task, ...]


SUPPORT = Agent(
    "support",
    0.6,
    "openai",
    ("gpt-4o", "gpt-4o-mini"),
    "You answer customers of an online shop. Look things up before you promise anything.",
    (
        Task(
            "delivery",
            "Where is order {n}?",
            "lookup_order",
            "order",
            "Order {n} left the depot and is with the carrier.",
            "Order {n} is with the carrier and should arrive within two days.",
            "Order {n} has not left the depot yet.",
            0.93,
        ),
        Task(
            "refund",
            "I would like to return item {n}.",
            "search_policies",
            "item",
            "Item {n} may be returned within 30 days, in its packaging.",
            "You can return item {n} within 30 days. A label is on its way.",
            "Item {n} cannot be returned.",
            0.84,
        ),
    ),
)
RESEARCH = Agent(
    "research",
    0.2,
    "openai",
    ("gpt-4o",),
    "You write short briefs from company filings, and cite each figure.",
    (
        Task(
            "brief",
            "Summarise the risks in filing {n}.",
            "fetch_filing",
            "filing",
            "Filing {n} names supplier concentration and currency exposure.",
            "Filing {n} has two main risks: few suppliers, and unhedged currency.",
            "Filing {n} names no risks.",
            0.86,
        ),
    ),
)
CODING = Agent(
    "coding",
    0.2,
    "anthropic",
    ("claude-sonnet-4-5",),
    "You fix small bugs. Run the tests before you finish.",
    (
        Task(
            "bugfix",
            "Fix the rounding bug in ticket {n}.",
            "run_sandbox",
            "ticket",
            "Patch for ticket {n} applied; 48 passed.",
            "Ticket {n} is fixed: totals are now rounded once, at the end.",
            "Ticket {n} is about time zones, so I left the rounding as it was.",
            0.8,
        ),
    ),
)
AGENTS = (SUPPORT, RESEARCH, CODING)
