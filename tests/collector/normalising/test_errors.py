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
        "Cannot truncate prompt with n_keep (5000) >= n_ctx (4096)",
        "Error code: 400 - {'error': {'code': '1261', 'message': 'Prompt exceeds max length'}}",
        "The model is loaded with context length of only 8192 tokens, which is not enough.",
        "Invalid request: Your request exceeded model token limit: 262144 (requested: 265424)",
        "invalid params, context window exceeds limit",
        "tokens in request more than max tokens allowed",
        "prompt token count of 140000 exceeds the limit of 128000",
        "Range of input length should be [1, 30720]",
        "The input (9000 tokens) is longer than the model's context length (8192 tokens).",
        "The decoder prompt (length 9000) is longer than the maximum model length of 8192.",
        "Input length 9000 exceeds the maximum allowed input length of 8192",
        "Input validation error: `inputs` must have less than 4096 tokens. Given: 5000",
        "'max_tokens' is too large: 4096. The maximum context length is 8192 and you sent 6000 input tokens",
        "Too many input tokens. Max input tokens: 8192, request input token count: 9000",
        "too many total text bytes: 9000000",
        "Unable to submit request because the input token count is 40000 but model only supports up to 32768",
        "The conversation is too long, please start a new one",
        "PromptTooLongError",
        "输入长度超过模型上限",
    ],
    "rate_limit": [
        "Error code: 429 - slow down",
        "Request too large for gpt-4o on tokens per min (TPM): Limit 30000, Requested 45000.",
        "ThrottlingException: Too many tokens, please wait before trying again.",
        "RESOURCE_EXHAUSTED",
        "Too many tokens, please wait before trying again.",
        "Too many tokens per day, please wait before trying again.",
        "This request would exceed your limit of 40,000 input tokens per minute. Reduce the prompt length.",
        "Daily token limit exceeded: 1000000",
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
        "Request to model gpt-4o exceeded the time limit of 60 seconds",
        "The request was not served, because the model has too many concurrent users",
        "The prompt was blocked: toxicity score exceeds the limit",
        "max_tokens is too large: 50000",
        "{'type': 'invalid_request_error', 'message': 'max_tokens: 90000 > 64000, the most output tokens'}",
        "max_tokens=100000 cannot be greater than max_model_len=32768",
        "The length limit was reached - CompletionUsage(completion_tokens=16384, prompt_tokens=900)",
        "413 request_too_large: Request exceeds the maximum allowed number of bytes.",
        "413 Request Entity Too Large",
        "Request payload size exceeds the limit: 20971520 bytes.",
        "messages.0.content.1.image.source.base64: image exceeds 5 MB maximum",
        "Invalid 'messages[1].tool_calls[0].id': string too long. Expected maximum length 40",
        "Invalid 'messages': array too long. Expected an array with maximum length 2048",
        "This request requires more credits, or fewer max_tokens. You can only afford 900 prompt tokens",
        "Prompt tokens exceed the budget of this key",
        "The prompt was blocked: its risk score exceeds the threshold",
        "Too many tokens",
        "context canceled",
        "The request took too long to complete for this model",
        "num_ctx must be an integer, got str",
    ],
}


def test_errors_are_classified_by_their_wording():
    expected = {message: name for name, messages in MESSAGES.items() for message in messages}
    trace = Trace()
    for message in expected:
        trace.llm(error=message)
    assert {step.error_message: step.error for step in steps_of(trace)} == expected


def test_a_long_input_is_an_overflow_on_a_model_call_but_not_on_a_tool():
    message = "Input length exceeds the maximum of 255"
    steps = steps_of(Trace().llm(error=message).tool("save", error=message))
    assert [step.error for step in steps] == ["context_length", "other"]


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
