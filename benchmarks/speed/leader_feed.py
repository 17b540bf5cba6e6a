"""Writes what the trackers of a very large fleet would write, without running them.

A few hundred synthetic sessions go through the real pipeline. Every row that the tracker wrote for them, each
revision included, becomes a model. ClickHouse then copies the models with new ids, second by second, at the
delays that the originals had.
"""

import json
import random

from benchmarks.speed.past_runs import AGENTS, SERVICES, record
from fleetlens.replay.simulation import Simulation
from fleetlens_core.clock import HOUR, SECOND
from fleetlens_core.store.feeds import Stream
from testkit import prompts
from testkit.traces import Trace

_MODEL_SESSIONS = 500
_LEARNING_SESSIONS = 200  # these come first, so that the baselines and the variants are known
_TURNS = (1, 1, 1, 2, 2, 3, 4)
_STEP_SECONDS = 10  # a turn's spans arrive in two steps, and the session's next turn starts in the third
_RUNS_PER_REPLICA = 500  # each second. Every replica publishes one batch a second.
_CUSTOMER = "Placeholder"  # each copied session gets a name of its own instead
_TOOLS = ("search", "read", "lookup_order", "run_tests")
_NOTED_SESSIONS = 0.02  # in which the user repeats a request


def _messages(role, text):
    return json.dumps([{"role": role, "parts": [{"type": "text", "content": text}]}])


def _session(rng, at):
    """Return a session's runs, 20 seconds apart. 4% of runs fail, 1% loop and 80% are scored.

    Half of the agents have the customer's name in their system prompt, so each session has another prompt.
    """
    [rank] = rng.choices(range(len(AGENTS)), [1 / (n + 1) for n in range(len(AGENTS))])
    system = prompts.passage(random.Random(rank), 25)
    if rank % 2:
        system += f"\nThe customer is {prompts.name(rng)} {_CUSTOMER}{rng.randrange(10**6)}.\nBe brief."
    common = {
        "gen_ai.conversation.id": rng.randbytes(8).hex(),
        "tenant.id": f"tenant-{int(200 * rng.random() ** 3)}",
        "task.category": f"category-{rng.randrange(6)}",
    }
    resource = {"service.version": "2.7.0", "deployment.environment.name": "production", "k8s.node.name": "n"}
    repeats, request, runs = rng.random() < _NOTED_SESSIONS, None, []
    for turn in range(rng.choice(_TURNS)):
        request = request if request and repeats else prompts.passage(rng, 2)
        start = at + (2 * turn - 1) * _STEP_SECONDS * SECOND
        trace = Trace(AGENTS[rank], service=SERVICES[rank % 3], at=start, resource=resource, rng=rng)
        _add_spans(trace, rng, common, system, request)
        runs.append(trace)
    return runs


def _add_spans(trace, rng, common, system, request):
    call = common | {
        "gen_ai.provider.name": "openai",
        "gen_ai.system_instructions": json.dumps([{"type": "text", "content": system}]),
        "gen_ai.input.messages": _messages("user", request),
    }
    tokens, loops, result = rng.randint(1000, 8000), rng.random() < 0.01, prompts.passage(rng, 4)
    for _ in range(12 if loops else rng.randint(1, 5)):
        trace.llm(tokens, rng.randint(20, 300), attributes=call, seconds=0.3 + rng.random() / 2)
        if loops:
            trace.tool("search", {"document": 0}, result, attributes=common, seconds=0.2)
        else:
            arguments, result = {"document": rng.randrange(10**6)}, prompts.passage(rng, 4)
            trace.tool(rng.choice(_TOOLS), arguments, result, attributes=common, seconds=0.2)
        tokens += rng.randint(100, 900)
    trace.llm(tokens, rng.randint(20, 300), text=prompts.passage(rng, 3), attributes=call)
    scores = {"success": float(rng.random() < 0.97)} if rng.random() < 0.8 else None
    trace.root(common, error="gave up" if rng.random() < 0.04 else None, scores=scores)


def _play(simulation, store, rng, count):
    """Send sessions that all start now, and run the jobs until they have closed. Return their runs."""
    began = store.clock.now()
    sessions = [_session(rng, began) for _ in range(count)]
    for step in range(2 * max(_TURNS) + 7):
        now, (turn, second_half) = began + step * _STEP_SECONDS * SECOND, divmod(step, 2)
        store.clock.move_to(now)
        if runs := [session[turn] for session in sessions if turn < len(session)]:
            simulation.load(
                [record(run, run.spans[2:] if second_half else run.spans[:2], now) for run in runs]
            )
        simulation.run_at(now)
    return sessions


def make_models(settings, store):
    """Run the model sessions through the pipeline, and keep their rows. `pick` numbers the sessions."""
    rng, simulation = random.Random(0), Simulation(settings, store)
    _play(simulation, store, rng, _LEARNING_SESSIONS)
    began = store.clock.now() + _STEP_SECONDS * SECOND
    store.clock.move_to(began)
    store.command("SYSTEM STOP MERGES")  # a merge keeps only a run's last revision
    sessions = _play(simulation, store, rng, _MODEL_SESSIONS)
    store.command(
        "CREATE TABLE model_runs ENGINE = Log AS SELECT run.1 AS trace_id, run.2 AS pick, run.3 AS turn"
        " FROM (SELECT arrayJoin({runs:Array(Tuple(String, UInt64, Int64))}) AS run)",
        {"runs": [(run.id, n, turn) for n, runs in enumerate(sessions) for turn, run in enumerate(runs)]},
    )
    for table in ("summaries", "findings", "trace_index", "notes"):
        store.command(
            f"CREATE TABLE model_{table} ENGINE = Log AS SELECT *,"
            f" intDiv(inserted_at - {began}, {SECOND}) AS delay FROM {table} JOIN model_runs USING trace_id"
        )
    store.command("SYSTEM START MERGES")


class Trackers:
    """Stands in for all trackers, after `make_models`. Sessions start at a steady rate, also before second 0.
    A run is written only if it starts in second 0 or later."""

    def __init__(self, store, runs_a_second):
        self.began = store.clock.now() + SECOND
        self._store, self._replicas = store, max(1, runs_a_second // _RUNS_PER_REPLICA)
        self._modelled_at = store.scalar("SELECT min(inserted_at) FROM model_summaries")
        model_runs = store.scalar("SELECT count() FROM model_runs")
        self._sessions_a_second = round(runs_a_second * _MODEL_SESSIONS / model_runs)
        # A prompt is stored with each of the two batches of its run's spans.
        store.command(
            "CREATE TABLE model_prompts ENGINE = Log AS SELECT id, text, pick, turn, delay,"
            f" text LIKE '%{_CUSTOMER}%' AS is_personal FROM"
            " (SELECT DISTINCT JSONExtractUInt(details, 'prompts', 'ids', 1) AS id, pick, turn,"
            f"  arrayJoin([2 * turn, 2 * turn + 1]) * {_STEP_SECONDS} AS delay FROM model_summaries) AS used"
            " JOIN (SELECT id, text FROM prompts LIMIT 1 BY id) AS texts USING id"
        )
        store.command(
            "CREATE TABLE model_rows ENGINE = Log AS SELECT * FROM model_summaries"
            " JOIN (SELECT DISTINCT pick, id AS prompt, is_personal FROM model_prompts) AS used USING pick"
        )
        self._columns = {
            table: [name for name, _, kind, *_ in store.rows(f"DESCRIBE {table}") if kind in ("", "DEFAULT")]
            for table in ("summaries", "findings", "trace_index", "prompts")
        }

    def write(self, second):
        """Insert and publish the rows of one second. The clock must be at that second."""
        shifted = ("started_at", "ended_at", "first_seen", "last_seen")
        summary = {name: f"m.{name} + shift" for name in shifted} | {
            "hour": f"intDiv(m.first_seen + shift, {HOUR})",
            "first_closed": "if(m.first_closed = 0, 0, m.first_closed + shift)",
            "first_batch": _batch("m.first_seen + shift"),
            "last_batch": _batch("m.last_seen + shift"),
            "session_id": "session",
            "dimensions": "mapUpdate(m.dimensions, map('node', concat('node-', toString(n % 40))))",
            "details": _personal("m.details", "toString(m.prompt)", "toString(own_prompt)"),
            "score_details": "replaceRegexpAll(m.score_details, '\"scored_at\":[0-9]+',"
            " concat('\"scored_at\":', toString({now:Int64})))",
            "finding_ids": "arrayMap(each -> lower(hex(sipHash64(each, n))), m.finding_ids)",
        }
        finding = {name: f"m.{name} + shift" for name in ("detected_at", "onset")}
        finding |= {"id": "lower(hex(sipHash64(m.id, n)))", "session_id": "session"}
        prompt = {
            "batch_id": _batch("{now:Int64}"),
            "id": "if(m.is_personal, own_prompt, m.id) AS new_prompt",
            "text": _personal(
                "m.text", f"'{_CUSTOMER}'", "translate(left(session, 10), '0123456789', 'ghijklmnop')"
            ),
        }
        self._copy("prompts", "prompts", second, prompt, "LIMIT 1 BY new_prompt")
        self._copy("trace_index", "trace_index", second, {"first_seen": "m.first_seen + shift"})
        self._copy("findings", "findings", second, finding)
        self._copy("summaries", "rows", second, summary)
        for stream, table in ((Stream.RUNS, "summaries"), (Stream.FINDINGS, "findings")):
            self._store.command(
                "INSERT INTO batches (stream, batch_id, rows, inserted_at)"
                f" SELECT '{stream}', {self._own_batch} AS id, count(), {{now:Int64}}"
                f" FROM {self._copies(table, second)} GROUP BY id SETTINGS {_JOINS_AS_WRITTEN}",
                {"now": self._store.clock.now()},
            )
            # The embedded store's feeds look for batches only after this count has changed.
            published = (
                f"SELECT count() FROM batches WHERE stream = '{stream}' AND inserted_at = {{now:Int64}}"
            )
            self._store.writes[f"stream {stream}"] += self._store.scalar(
                published, {"now": self._store.clock.now()}
            )

    def expected_notes(self, kind, until):
        """Return SQL for the copies that must have such a note, of the sessions that were written whole."""
        count = self._sessions_a_second
        return (
            f"SELECT {_TRACE_ID} FROM (SELECT number AS n, cityHash64(n) % {_MODEL_SESSIONS} AS pick"
            f" FROM numbers({_SECOND_0 * count}, {until * count})) AS r JOIN model_notes AS m USING pick"
            f" WHERE kind = '{kind}' AND intDiv(n, {count}) - {_SECOND_0} + delay < {until}"
        )

    @property
    def _own_batch(self):
        return _batch("{now:Int64}", f"cityHash64({_TRACE_ID}) % {self._replicas}")

    def _copies(self, models, second):
        count = self._sessions_a_second
        return f"""(
            SELECT delay, toUInt64(({_SECOND_0 + second} - delay) * {count} + number) AS n,
                cityHash64(n) % {_MODEL_SESSIONS} AS pick, lower(hex(sipHash64(n))) AS session,
                sipHash64(n, 'prompt') AS own_prompt,
                {self.began - self._modelled_at} + ({second} - delay) * {SECOND} AS shift
            FROM (SELECT DISTINCT delay FROM model_{models}) AS delays CROSS JOIN numbers({count}) AS each
        ) AS r JOIN model_{models} AS m ON m.pick = r.pick AND m.delay = r.delay
        WHERE {second} - m.delay + m.turn * {2 * _STEP_SECONDS} >= 0"""

    def _copy(self, table, models, second, changed, end=""):
        changed = {"trace_id": _TRACE_ID, "inserted_at": "{now:Int64}", "batch_id": self._own_batch} | changed
        columns = {name: changed.get(name, f"m.{name}") for name in self._columns[table]}
        self._store.command(
            f"INSERT INTO {table} ({', '.join(columns)}) SELECT {', '.join(columns.values())}"
            f" FROM {self._copies(models, second)} {end} SETTINGS {_JOINS_AS_WRITTEN}",
            {"now": self._store.clock.now()},
        )


# ClickHouse would choose an order of joins that is fifty times slower.
_JOINS_AS_WRITTEN = (
    "query_plan_optimize_join_order_limit = 0, query_plan_join_swap_table = 0,"
    " enable_lazy_columns_replication = 0"
)
_SECOND_0 = 1000  # keeps the numbers of earlier sessions positive
_TRACE_ID = "lower(hex(sipHash128(n, m.turn)))"


def _personal(text, old, new):
    """Return SQL that replaces a part of the text if the run's prompt is personal."""
    return f"if(m.is_personal, replaceOne({text}, {old}, {new}), {text})"


def _batch(instant, replica="0"):
    return f"concat(lower(hex({instant})), leftPad(toString({replica}), 12, '0'))"
