"""Whether a span failed, and in which way."""

from functools import cache

import polars as pl

from fleetlens_core.conventions.convention import Fact
from fleetlens_core.model.step import ErrorClass, StepKind

_STATUS_OK, _STATUS_ERROR = 1, 2
_READ_CHARS = 4000  # the cause is named at the start; what follows is a stack trace or an echoed prompt

# Control flow is known by how the text starts, because ordinary failures mention interrupts too.
_CONTROL_FLOW = (
    r"(?m)^\(?\[?(\w+\.)*(Graph(Interrupt|BubbleUp|Drained)|NodeInterrupt|ParentCommand|InterruptException"
    r"|CallDeferred|ApprovalRequired|Handoff(Exception|Signal)?|AgentHandoff|WaitingForEvent|GeneratorExit"
    r"|Stop(Async)?Iteration|(Human|User)InputRequired|HumanFeedbackPending)(\(|:|$)"
    r"|^\(?\[?(Interrupt\((value|id)=|Command\((graph|goto|update)=)"
)


def _status(codes: str) -> str:
    return rf"(?m:^({codes})\b)|(error|status|code|http)\W{{0,4}}({codes})\b"


# The first match wins. A limit on tokens per minute is worded like a full context, so it comes before.
_WORDINGS: dict[ErrorClass, tuple[str, ...]] = {
    ErrorClass.STEP_LIMIT: (
        r"GraphRecursionError|recursion limit of \d+",
        r"UsageLimitExceeded|LlmCallsLimitExceeded|(Model|Tool)CallLimitExceeded",
        r"Max(Turns|Steps|Iterations)\w*(Exceeded|Error|Reached)|error_max_turns",
        r"max(imum)?[ _](number of )?(turns|steps|iterations|llm calls|rounds).{0,30}(exceeded|reached)",
        r"(reached|exceeded|hit) (the |its )?max(imum)?[ _](number of )?(turns|steps|iterations|rounds)",
        r"\b(step|turn|iteration)[ _]limit",
    ),
    ErrorClass.RATE_LIMIT: (
        r"rate[ _-]?limit|too ?many ?requests|throttl|resource[ _]?exhausted",
        r"tokens per (min|day)|insufficient_quota|quota exceeded|exceeded your current quota",
        _status("429"),
    ),
    ErrorClass.CONTEXT_LENGTH: (
        r"context[ _]?(length|window|size|limit)?[ _]?(is |was |has been )?(exceeded|overflow)",
        r"context window (is )?full|exceeds (the )?token limit",
        r"maximum (context|prompt) length",  # OpenAI, Azure, vLLM, DeepSeek, Mistral, OpenRouter, xAI
        r"exceed\w* .{0,40}context (window|length|size|limit)",  # Responses API, Anthropic, llama.cpp
        r"(prompt|input) (is )?too long|PromptTooLong",  # Anthropic, Bedrock, Ollama
        r"input token count.{0,40}exceeds|input token count is \d+ but",  # Gemini, Vertex AI
        r"too many (input )?tokens|too many total text bytes",  # Bedrock, Cohere
        r"reduce the length of the messages",  # Groq, Cerebras
        r"(longer|greater) than the (model's |maximum )?(context|model) length",  # SGLang, vLLM, LM Studio
        r"input tokens exceed the configured limit|exceeded model token limit",  # OpenAI, Moonshot
        r"prompt token count of \d+ exceeds|range of input length should be",  # Copilot, Qwen
        r"`inputs` (tokens \+ `max_new_tokens` must be|must have less than)",  # Hugging Face TGI, Together
    ),
    ErrorClass.TIMEOUT: (
        r"timeout|\btime[ _-]out\b|timed out|deadline[ _]?exceeded",
        _status("408|504"),
    ),
    ErrorClass.SERVER: (
        r"internal[ _]?server|service[ _]?unavailable|bad ?gateway|overloaded|server[ _]?error",
        r"APIConnectionError|connection ?(error|reset|refused)|ECONN(RESET|REFUSED)",
        _status(r"5\d\d"),
    ),
}

_MALFORMED = (
    r"OutputParser|JSONDecodeError|NoObjectGenerated|AI_JSONParse|AI_TypeValidation|AgentParsingError"
)


def classified(spans: pl.DataFrame) -> pl.DataFrame:
    """Adds `error` and `malformed`, and leaves the error's type and message only where there is one."""
    suspects = spans.filter(_failed() | pl.col("exception_type").is_not_null() | _message().is_not_null())
    verdicts = _classify(suspects) if suspects.height else None
    columns = {"error": "", "error_type": "", "error_message": "", "malformed": None}
    spans = spans.with_columns(
        pl.lit(empty, pl.Boolean if empty is None else pl.String).alias(name)
        for name, empty in columns.items()
    )
    return spans if verdicts is None else spans.update(verdicts, on="row")


@cache
def _failed() -> pl.Expr:
    status = pl.col("status_code")
    unanswered = (pl.col("kind") == StepKind.LLM) & pl.col(Fact.OUTPUT_TOKENS).is_null()
    refused = pl.col("exception_type").is_not_null() | (pl.col(Fact.HTTP_STATUS) >= 400)
    return (
        (status == _STATUS_ERROR)
        | (pl.col(Fact.STATUS).str.to_lowercase() == "error")
        | ((status != _STATUS_OK) & (pl.col(Fact.ERROR_TYPE).is_not_null() | (unanswered & refused)))
        | (pl.col(Fact.FINISH_REASON) == "step_limit")
    ).fill_null(False)


def _message() -> pl.Expr:
    status = pl.when(pl.col("status_message") != "").then("status_message")
    return pl.coalesce("exception_message", status, Fact.ERROR_MESSAGE)


def _classify(suspects: pl.DataFrame) -> pl.DataFrame:
    text, http = pl.col("text"), pl.col(Fact.HTTP_STATUS)
    sources = ("exception_type", Fact.ERROR_TYPE, "exception_message", "status_message", Fact.ERROR_MESSAGE)
    parts = [*(pl.col(source).str.head(_READ_CHARS) for source in sources), http.cast(pl.String)]
    error = pl.coalesce(
        pl.when(text.str.contains(_CONTROL_FLOW)).then(pl.lit(ErrorClass.CONTROL_FLOW.value)),
        pl.when(~_failed()).then(pl.lit(ErrorClass.NONE.value)),
        pl.when(pl.col(Fact.FINISH_REASON) == "step_limit").then(pl.lit(ErrorClass.STEP_LIMIT.value)),
        *(
            pl.when(text.str.contains("(?i)" + "|".join(patterns))).then(pl.lit(error_class.value))
            for error_class, patterns in _WORDINGS.items()
        ),
        pl.lit(ErrorClass.OTHER.value),
    )
    return (
        suspects.lazy()
        .with_columns(text=pl.concat_str(parts, separator="\n", ignore_nulls=True))
        .select(
            "row",
            error=error,
            error_type=pl.coalesce("exception_type", Fact.ERROR_TYPE),
            error_message=_message(),
            malformed=pl.when(text.str.contains(_MALFORMED)).then(True),
        )
        .filter(pl.col("error") != "")
        .collect()
    )
