"""Finds runs by a phrase, a user, a session or the start of a trace id, and says what was not searched."""

from collections.abc import Iterator

from fleetlens_api.models.runs import RunQuery
from fleetlens_api.models.search import Excerpt, Match, RunPage, Search
from fleetlens_api.services.parameters import decode_position, encode_position
from fleetlens_api.services.runs import list_runs, read_runs, run_filter
from fleetlens_core.conventions.searchable import SearchedAttributes, texts_in
from fleetlens_core.model.span import StoredSpan
from fleetlens_core.phrases import excerpt, forms_of
from fleetlens_core.queries.search import Found, Searched, find_text, spans_of_hits
from fleetlens_core.settings import Settings
from fleetlens_core.store import Store
from fleetlens_core.text import plural

_MAX_EXCERPTS = 50
_EXCERPT_CONTEXT = 80  # characters on each side
# A slice that is begun may take all of `queries.timeout`, so none is begun after this share of it.
_SHARE_OF_TIMEOUT = 0.3


def search_runs(store: Store, settings: Settings, query: RunQuery) -> RunPage:
    """List the runs that meet the query. With `q`, also say where each matches and what was not searched."""
    if query.q is None:
        page = list_runs(store, settings, query)
        return RunPage(items=page.items, next=page.next)
    limits = settings.queries.limits()
    found = find_text(
        store,
        run_filter(store, settings, query),
        query.q,
        sort=query.sort,
        after=decode_position(query.cursor, query.sort),
        limit=query.limit,
        seconds=settings.queries.timeout.total_seconds() * _SHARE_OF_TIMEOUT,
        limits=limits,
    )
    runs = read_runs(store, settings, {hit.trace_id: hit.first_seen for hit in found.hits})
    hits = [hit for hit in found.hits if hit.trace_id in runs]
    attributes, forms = SearchedAttributes(settings), forms_of(query.q)
    excerpts = {
        trace_id: next(_excerpts(span, attributes, forms), None)
        for trace_id, span in spans_of_hits(store, hits[:_MAX_EXCERPTS], limits).items()
    }
    search = Search(
        matches=[
            Match(trace_id=hit.trace_id, by=hit.by, span_id=hit.span_id, excerpt=excerpts.get(hit.trace_id))
            for hit in hits
        ],
        searched=found.runs[Searched.WHOLE] + found.runs[Searched.CUT],
        cut=found.runs[Searched.CUT],
        no_content=found.runs[Searched.NO_CONTENT],
        sampled_out=found.runs[Searched.SAMPLED_OUT],
        expired=found.runs[Searched.EXPIRED],
        out_of_time=found.out_of_time,
        notes=_notes(found, settings),
    )
    return RunPage(items=list(runs.values()), next=encode_position(found.next, query.sort), search=search)


def _excerpts(span: StoredSpan, attributes: SearchedAttributes, forms: list[str]) -> Iterator[Excerpt]:
    for value in attributes.values_of(span):
        for text in texts_in(value.encode(), lambda _: True):
            for form in forms:
                if found := excerpt(text, form, _EXCERPT_CONTEXT):
                    yield Excerpt(**found._asdict())


def _notes(found: Found, settings: Settings) -> list[str]:
    why_no_content = (
        "their messages, arguments and results were not recorded"
        if settings.redaction.store_content
        else "content storage is off (`redaction.store_content`)"
    )
    sentences = {
        Searched.SAMPLED_OUT: "Not searched: {} that sampling did not keep past `sampling.hot_window`.",
        Searched.EXPIRED: "Not searched: {} whose spans have expired (`retention.spans`).",
        Searched.NO_CONTENT: f"Not searched, apart from errors: {{}} without content; {why_no_content}.",
        Searched.CUT: "Searched in part: {} with text cut short, by `limits.value_bytes` or by the sender.",
    }
    notes = [
        text.format(plural(found.runs[why], "run")) for why, text in sentences.items() if found.runs[why]
    ]
    if found.out_of_time:
        notes.append("The search ran out of time before the last run. Go on, or narrow it with a filter.")
    return notes
