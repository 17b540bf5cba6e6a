from testkit.traces import Trace
from tests.support.steps import steps_of, with_event

MESSAGES = {
    "context_length": [
        "This model's maximum context length is 128000 tokens. However, your messages resulted in 155000",
        "Your input exceeds the context window of this model. Please adjust your input and try again.",
        "Input tokens exceed the configured limit of 272000 tokens.",
        "400 prompt is too long: 210000 tokens > 200000 maximum",
        "input length and `max_tokens` exceed context limit: 198000 + 8192 > 200000",
        "ValidationException: Input is too long for requested model.",
        "The input token count (1200000) exceeds the maximum number of tokens allowed (1048576).",
        "Prompt contains 40000 tokens, too large for model with 32768 maximum context length",
        "This model's maximum prompt length is 131072 but the request contains 140000 tokens.",
        "too many tokens: total number of tokens in the prompt cannot exceed 4081",
        "Please reduce the length of the messages or completion.",
        "the request exceeds the available context size, try increasing it",
        "`inputs` tokens + `max_new_tokens` must be <= 8192",
        "litellm.ContextWindowExceededError",
    ],
    "rate_limit": [
        "Error code: 429 - slow down",
        "Request too large for gpt-4o on tokens per min (TPM): Limit 30000, Requested 45000.",
        "ThrottlingException: Too many tokens, please wait before trying again.",
        "RESOURCE_EXHAUSTED",
    ],
    "server": ["Error code: 529 - Overloaded", "503 Service Unavailable", "status code 500"],
    "timeout": ["Request timed out.", "httpx.ReadTimeout", "context deadline exceeded"],
    "step_limit": ["Recursion limit of 25 reached", "Max turns (10) exceeded", "Reached max steps."],
    "control_flow": ["(Interrupt(value='Approve?', id='1'),)", "langgraph.errors.ParentCommand: x"],
    "other": [
        "Invalid API key",
        "KeyboardInterrupt",
        "The connection was interrupted",
        "handoff failed: no such agent",
        "bad runtime output for order 429",
        "over the return limit",
        "max_tokens is too large: 50000",
    ],
}


def test_errors_are_classified_by_their_wording():
    expected = {message: name for name, messages in MESSAGES.items() for message in messages}
    trace = Trace()
    for message in expected:
        trace.llm(error=message)
    assert {step.error_message: step.error for step in steps_of(trace)} == expected


def test_a_failure_is_seen_without_an_error_status():
    trace = Trace().llm(None, None, attributes={"error.type": "RateLimitError"})
    trace.llm(None, None, attributes={"http.response.status_code": 502})
    with_event(trace.llm(None, None), "exception", {"exception.type": "APITimeoutError"})
    trace.tool("a", attributes={"gen_ai.tool.status": "error"})
    assert [step.error for step in steps_of(trace)] == ["rate_limit", "server", "timeout", "other"]


def test_an_exception_that_a_call_recovered_from_is_not_a_failure():
    trace = with_event(Trace().llm(), "exception", {"exception.type": "RateLimitError"})
    (step,) = steps_of(trace)
    assert (step.error, step.error_type) == ("", "")


def test_the_last_exception_names_the_cause():
    trace = with_event(Trace().llm(error="failed"), "exception", {"exception.type": "RateLimitError"})
    with_event(trace, "exception", {"exception.type": "ContextWindowOverflowException"})
    assert steps_of(trace)[0].error == "context_length"
