"""Adds a run's symptoms to its measures."""

from collections.abc import Sequence
from fnmatch import fnmatchcase

import msgspec

from fleetlens_analytics.baselines.tool_habits import NEEDS_TOOLS, needs_tools
from fleetlens_analytics.runs.gaps import Gap, shows_reply
from fleetlens_analytics.runs.view import RunView, is_whole
from fleetlens_analytics.symptoms import tool_calls
from fleetlens_analytics.symptoms.ending import Ending, ending, is_reply
from fleetlens_analytics.symptoms.user_turns import (
    REPEATS_EARLIER_TRACE,
    first_request,
    has_no_user,
    repeats_or_corrects,
    user_turns,
)
from fleetlens_core.model.digest import Mark
from fleetlens_core.model.learned import Learned
from fleetlens_core.model.note import Note
from fleetlens_core.model.run import Run, State
from fleetlens_core.model.step import NO_CONTENT
from fleetlens_core.model.stop import STOPPED
from fleetlens_core.model.symptom import (
    FIRST_REQUEST,
    LATER_TURN,
    SYMPTOM,
    SYMPTOM_GRADER,
    SYMPTOM_RATE,
    USED_TOOLS,
    Symptom,
)
from fleetlens_core.settings.symptoms import SymptomSettings


def add_symptoms(
    run: Run, view: RunView | None, notes: Sequence[Note], settings: SymptomSettings, learned: Learned
) -> None:
    """Add a measure for each symptom that the spans could show, and `symptom_rate` if they could show all.

    Whether a measure is present must not depend on its value, or a cohort's rate would be biased. `view` is
    None if the run's steps have expired. Then only the notes can add a symptom to the stored summary.
    """
    names = settings.names
    if not (run.is_run and names):
        return
    if view is not None:
        _add_from_steps(view, settings)
    measures, noted = run.measures, {note.kind for note in notes}
    if SYMPTOM_RATE not in measures:
        return
    if measures.get(USED_TOOLS) == 0 and (NEEDS_TOOLS in noted or needs_tools(learned, run)):
        measures[SYMPTOM + Symptom.NO_TOOL_USED] = 1
    if REPEATS_EARLIER_TRACE in noted and Symptom.USER_REPEATED in names:
        measures[SYMPTOM + Symptom.USER_REPEATED] = 1
    measures[SYMPTOM_RATE] = max(measures.get(SYMPTOM + name, 0) for name in names)


def _add_from_steps(view: RunView, settings: SymptomSettings) -> None:
    run, names = view.run, settings.names
    if (run.state is State.OPEN and not is_whole(run)) or STOPPED in run.measures:
        return
    end = ending(view)
    if not (is_whole(run) or (end.call and is_reply(end.call))):
        return  # spans are missing, so the last one that arrived may not be how the run ended
    found = _from_tool_spans(view, end, settings) if run.tool_calls is not None else {}
    if settings.grader:
        run.measures[SYMPTOM_GRADER] = settings.grader
    if not _shows_ending(view, end):
        if end.call:
            run.gaps = sorted({*run.gaps, Gap.NO_REPLY_CONTENT.value})
    elif _was_read_with(view, settings.patterns_id):
        found = {**dict.fromkeys(names, False), **found, **_from_content(view, end, settings)}
        run.measures[SYMPTOM_RATE] = 0
        if (used := tool_calls.used_tools(view, end)) is not None and Symptom.NO_TOOL_USED in names:
            is_later_turn = tool_calls.is_later_turn(view)
            if run.agent in settings.needs_tools:
                found[Symptom.NO_TOOL_USED] = settings.needs_tools[run.agent] and not (used or is_later_turn)
            else:
                run.measures |= {USED_TOOLS: float(used), LATER_TURN: float(is_later_turn)}
        if Symptom.USER_REPEATED in names and (request := first_request(view, answered=bool(end.reply))):
            run.details[FIRST_REQUEST] = msgspec.to_builtins(request)
    run.measures.update((SYMPTOM + name, float(found[name])) for name in names if name in found)


def _was_read_with(view: RunView, patterns_id: int) -> bool:
    """An older collector, or one with other patterns, leaves no mark even where there is a symptom."""
    contents = (step.content for step in view.steps.values() if step.content)
    return all(each.symptom_patterns == patterns_id for each in contents if each.is_read_for_symptoms)


def _shows_ending(view: RunView, end: Ending) -> bool:
    """Return True if the final reply was recorded, or would have been if there had been one."""
    if end.reply or (end.call and shows_reply(end.call)):
        return True
    if end.call is None or (is_reply(end.call) and end.call.finish_reason != "content_filter"):
        return False
    return any(shows_reply(call) or (call.content or NO_CONTENT).task for call in view.calls)


def _from_tool_spans(view: RunView, end: Ending, settings: SymptomSettings) -> dict[str, bool]:
    """Return the symptoms that need no content."""
    found: dict[str, bool] = {Symptom.LAST_TOOL_FAILED: tool_calls.last_tool_failed(view, end)}
    for name, custom in settings.custom.items():
        if custom.tool:
            found[name] = any(fnmatchcase(tool.tool, custom.tool) for tool in view.tools)
    return found


def _from_content(view: RunView, end: Ending, settings: SymptomSettings) -> dict[str, bool]:
    marks = end.reply.marks if end.reply else ()
    call = end.call if end.call and is_reply(end.call) else None
    filtered = call is not None and call.finish_reason == "content_filter"
    blank = call is not None and bool((call.content or NO_CONTENT).blank)
    written_by_agent = call is not None and end.reply not in (None, (call.content or NO_CONTENT).output)
    turns = user_turns(view)
    drafts = bool(turns) and Mark.ASKS_FOR_WORDING in turns[-1].marks
    if drafts and not view.tools and Mark.NAMES_TASK not in marks:
        marks = tuple(mark for mark in marks if mark not in (Mark.REFUSES, Mark.GIVES_UP, Mark.HANDS_OVER))
    only_looked = tool_calls.only_looked(view)
    handed_over = Mark.HANDS_OVER in marks or any(tool_calls.hands_over(tool.tool) for tool in view.tools)
    return {
        Symptom.REFUSAL: filtered or Mark.REFUSES in marks,
        Symptom.GAVE_UP: Mark.GIVES_UP in marks,
        Symptom.EMPTY_REPLY: blank and not (filtered or written_by_agent),
        Symptom.HANDOVER: handed_over and not any(Mark.ASKS_FOR_PERSON in turn.marks for turn in turns),
        Symptom.INVALID_TOOL_CALL: Mark.INVALID_CALL in marks or tool_calls.has_invalid_call(view),
        Symptom.USER_REPEATED: repeats_or_corrects(turns),
        Symptom.UNBACKED_CLAIM: Mark.CLAIMS_ACTION in marks and only_looked and not drafts,
        Symptom.UNANSWERED_QUESTION: Mark.NEEDS_INPUT in marks and has_no_user(view.run) and only_looked,
        **{name: SYMPTOM + name in marks for name, custom in settings.custom.items() if custom.pattern},
    }
