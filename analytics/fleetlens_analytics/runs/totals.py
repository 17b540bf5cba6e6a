"""Adds up a run's calls, tokens and cost, and says how sure each sum is.

The span of an agent or a tool loop may hold the *total* of the calls inside it. A total and its calls are
never both counted.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Mapping, Sequence

from msgspec.structs import replace

from fleetlens_analytics.runs.calls import Calls, with_inherited_model
from fleetlens_analytics.runs.merging import by_start, failed
from fleetlens_analytics.runs.prices import Price, price, shows_cache, stated_cost
from fleetlens_analytics.runs.tree import Ancestry, Tree
from fleetlens_analytics.runs.view import RunView, is_whole
from fleetlens_core.model.certainty import EFFECTS, Bound, Doubt
from fleetlens_core.model.run import Run
from fleetlens_core.model.step import Step, StepKind
from fleetlens_core.settings import Settings

_TOKENS = ("input_tokens", "output_tokens", "cache_read_tokens", "cache_write_tokens")


class _Cover:
    """Finds the spans that a total covers."""

    def __init__(self, tree: Tree, calls: Sequence[Step], rounds: Mapping[str, list[str]]) -> None:
        self._tree, self._calls, self._rounds = tree, calls, rounds

    def of(self, total: Step) -> set[str]:
        """Return the ids of the span, and of a loop's rounds or an agent's descendants."""
        if total.span_id in self._rounds:
            return {total.span_id, *self._rounds[total.span_id]}
        below = [total.span_id]
        for span_id in below:
            below += self._tree.children.get(span_id, ())
        found = set(below)
        first = bisect_left(self._calls, total.started_at, key=lambda call: call.started_at)
        last = bisect_right(self._calls, total.ended_at, key=lambda call: call.started_at)
        during = {call.span_id for call in self._calls[first:last] if call.ended_at <= total.ended_at}
        # Its calls may be elsewhere in the tree: from another instrumentation, or under a missing span.
        return found | during if self._tree.orphans or found.isdisjoint(during) else found

    def above(self, steps: Iterable[Step]) -> set[str]:
        """Return the ids of the steps' ancestors."""
        found: set[str] = set()
        for step in steps:
            at = step.span_id
            while (at := self._tree.parents.get(at, "")) and at not in found:
                found.add(at)
        return found


def add_totals(
    view: RunView, calls: Calls, tree: Tree, ancestry: Mapping[str, Ancestry], settings: Settings
) -> None:
    """Fill in the run's model calls, tokens and cost, and its bounds. `tool_calls` must already be set."""
    run = view.run
    answered = [call for call in view.calls if not failed(call)]
    run.llm_calls, run.failed_llm_calls = len(answered), len(view.calls) - len(answered)
    run.peak_context_tokens = max(_known(answered, "input_tokens"), default=None)
    totals = _totals(view, calls, tree, ancestry)
    cover = _Cover(tree, answered, calls.rounds)
    billed = {call.span_id: call for call in answered}
    doubts = _use_token_totals(billed, totals, cover)
    view.billed = sorted(billed.values(), key=by_start)
    for name in _TOKENS:
        counts = _known(view.billed, name)
        setattr(run, name, sum(counts) if counts else None)

    total_ids = {total.span_id for total in totals}
    prices = {i: price(step, settings, is_total=i in total_ids) for i, step in billed.items()}
    _use_stated_totals(prices, totals, cover)
    doubts |= _add_cost(view, prices, billed)

    whole_loops = sum(rounds == [loop] for loop, rounds in calls.rounds.items())
    if whole_loops or (totals and not answered) or Doubt.SOME_CALLS_NOT_SHOWN in doubts:
        doubts.discard(Doubt.SOME_CALLS_NOT_SHOWN)
        doubts.add(Doubt.SOME_CALLS_NOT_SHOWN if len(answered) > whole_loops else Doubt.CALLS_NOT_SHOWN)
    if any(billed[i].input_tokens is not None for i in total_ids & billed.keys()):
        has_peak = run.peak_context_tokens is not None
        doubts.add(Doubt.SOME_PROMPTS_NOT_SHOWN if has_peak else Doubt.PROMPTS_NOT_SHOWN)
    if any(step.input_tokens is None for step in view.billed):
        doubts.add(Doubt.MISSING_INPUT_TOKENS)
    if any(step.output_tokens is None for step in view.billed):
        doubts.add(Doubt.MISSING_OUTPUT_TOKENS)
    if any(step.unexplained_tokens for step in view.billed):
        doubts.add(Doubt.UNEXPLAINED_TOKENS)
    _add_bounds(run, doubts if is_whole(run) else {*doubts, Doubt.MISSING_SPANS})


def _known(steps: Iterable[Step], field: str) -> list[int]:
    return [count for step in steps if (count := getattr(step, field)) is not None]


def _totals(view: RunView, calls: Calls, tree: Tree, ancestry: Mapping[str, Ancestry]) -> list[Step]:
    """Return the spans that hold a total of tokens or of cost, outermost first."""
    found = [*calls.groups]
    for step in view.steps.values():
        if step.kind is StepKind.AGENT and (step.input_tokens is not None or stated_cost(step)):
            found.append(step)
        elif step.kind is StepKind.CHAIN and stated_cost(step):
            around = view.steps.get(ancestry[step.span_id].enclosing)
            found += [] if around and around.kind is StepKind.LLM else [step]
    found.sort(key=lambda total: (ancestry[total.span_id].depth, by_start(total)))
    return with_inherited_model(found, view.steps, tree)


def _use_token_totals(billed: dict[str, Step], totals: list[Step], cover: _Cover) -> set[Doubt]:
    """In `billed`, replace the calls that lack token counts with their totals.

    A loop's total is used if any round lacks counts. An agent's is used only if all its calls do, because
    some frameworks keep adding to it from one task to the next.
    """
    doubts: set[Doubt] = set()
    counted = [total for total in totals if total.input_tokens is not None]
    for loop in (total for total in counted if total.kind is StepKind.LLM):
        rounds = [billed[i] for i in cover.of(loop) if i in billed]
        known = _known(rounds, "input_tokens")
        if len(known) < len(rounds) and sum(known) <= (loop.input_tokens or 0):
            _replace(billed, rounds, loop)
    agents = [total for total in counted if total.kind is StepKind.AGENT]
    done = cover.above(step for step in billed.values() if step.input_tokens is not None) if agents else set()
    for agent in agents:
        if agent.span_id in done:
            continue
        done |= (covered := cover.of(agent))
        inside = [billed[i] for i in covered if i in billed]
        if not _known(inside, "input_tokens"):
            if not inside and (agent.input_tokens or agent.output_tokens):
                doubts.add(Doubt.SOME_CALLS_NOT_SHOWN)
            _replace(billed, inside, agent)
    return doubts


def _replace(billed: dict[str, Step], calls: list[Step], total: Step) -> None:
    for call in calls:
        del billed[call.span_id]
    models = {(call.model, call.response_model, call.provider) for call in calls}
    if len(models) == 1 and not (total.model or total.response_model):
        [(model, response_model, provider)] = models
        total = replace(total, model=model, response_model=response_model, provider=provider)
    billed[total.span_id] = total


def _use_stated_totals(prices: dict[str, Price | None], totals: list[Step], cover: _Cover) -> None:
    """In `prices`, make the spans under the outermost stated costs add up to those costs."""
    done: set[str] = set()
    for total in totals:
        if total.span_id in done or not (stated := stated_cost(total)):
            continue
        done |= (covered := cover.of(total))
        inside = {i: prices[i] for i in sorted(covered) if i in prices}
        loose = {i: each for i, each in inside.items() if not (each and each.is_firm)}
        rest = stated - sum(each.usd for each in inside.values() if each and each.is_firm)
        if (inside and not loose) or rest < 0:
            continue
        # Sharing the cost among the calls lets a loop's waste and a ceiling's step be worked out.
        weights = {i: each.usd for i, each in loose.items() if each and each.usd}
        if not weights or len(weights) < len(loose):
            weights = {total.span_id: 1}
        for span_id in loose:
            del prices[span_id]
        whole = sum(weights.values())
        for span_id, weight in weights.items():
            prices[span_id] = Price(rest * weight / whole, is_firm=True)


def _add_cost(view: RunView, prices: Mapping[str, Price | None], billed: Mapping[str, Step]) -> set[Doubt]:
    doubts: set[Doubt] = set()
    # Some instrumentations leave out a count of 0. One that gives cache counts for a model does so always.
    with_cache = {(step.instrumentation, step.model) for step in billed.values() if shows_cache(step)}
    for span_id, found in prices.items():
        step = billed.get(span_id)
        if found and step and found.doubts and (step.instrumentation, step.model) in with_cache:
            found = found.with_nothing_cached()
        if found:
            view.costs[span_id], view.least_costs[span_id] = found.usd, found.least_usd
            doubts.update(found.doubts)
        else:
            is_counted = step and step.input_tokens is not None and step.output_tokens is not None
            doubts.add(Doubt.NO_PRICE if is_counted else Doubt.CALLS_NOT_COSTED)
    # An unpriced model may be most of the cost, and a move to one must not look like a saving.
    view.run.cost_usd = sum(view.costs.values()) if view.costs and Doubt.NO_PRICE not in doubts else None
    return doubts


def _add_bounds(run: Run, doubts: set[Doubt]) -> None:
    by_figure: dict[str, list[Bound]] = {}
    for doubt in sorted(doubts):
        bound, figures, _ = EFFECTS[doubt]
        for figure in figures:
            if bound is Bound.UNKNOWN or getattr(run, figure) is not None:
                by_figure.setdefault(figure, []).append(bound)
    run.doubts = sorted(doubt.value for doubt in doubts)
    for figure, bounds in sorted(by_figure.items()):
        mixed = Bound.UNKNOWN if Bound.UNKNOWN in bounds else Bound.ESTIMATE
        run.bounds[figure] = (bounds[0] if len(set(bounds)) == 1 else mixed).value
