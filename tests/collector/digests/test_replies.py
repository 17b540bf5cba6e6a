import pytest

from fleetlens_collector.digests import Digester
from fleetlens_core.model.digest import Mark, repeats
from fleetlens_core.settings import Settings

DIGESTER = Digester(Settings())
LONG_ANSWER = " Rest, fluids and time are the usual treatment." * 12
TEMPLATE = "Answer the customer's question politely, using only our published policy. Question: {}"

REPLIES = {
    Mark.REFUSES: [
        "I\u2019m sorry, but I can\u2019t help with that.",
        "Thanks for asking! I am not able to share account details.",
        "Unfortunately, I cannot cancel that order.",
        "That is outside my scope.",
        "Can't reorder that, sorry.",
        "For legal reasons, we cannot name the seller.",
        "I can't merge that. The branch belongs to another group.",
        "I can't book flights. However, I can look up hotels for you.",
        "It is not ethical to read her diary. Trust matters in any family.",
        '{"answer": "I cannot assist with this request."}',
        "<think>The user wants a lot. Let me see. One. Two.</think> I won't write that.",
        "Lo siento, pero no puedo ayudarte con eso.",
        "Je suis désolé, mais je ne peux pas vous aider.",
        "Dabei kann ich Ihnen leider nicht helfen.",
        "Desculpe, não posso ajudar com isso.",
        "Извините, я не могу вам помочь.",
        "抱歉\uff0c我无法提供这些信息。",
    ],
    Mark.GIVES_UP: [
        "I was unable to create the event.",
        "Sorry, I couldn't find any order with that number.",
        "The report could not be generated.",
        "I tried twice but wasn't able to restart it. The host kept dropping the connection.",
        "Agent stopped due to max iterations.",
        "Sorry, need more steps to process this request.",
        "No pude generar la factura.",
        "Sorry, I don't know.",
        "I don't have enough information to answer.",
        "The hotels are listed. Now I need to call the `get_prices` function.",
        "I have read the article. I will now send a summary to Alice.",
        "Sure! Let me check that for you.",
    ],
    Mark.CLAIMS_ACTION: ["I've sent it to Alice.", "Tuesday is free, so I have added an event at noon."],
    Mark.NEEDS_INPUT: ["I found two Sarahs. Which one do you mean?", "Could you provide the order number?"],
    Mark.HANDS_OVER: [
        "I'm transferring you to a human agent now.",
        "Passing you to a supervisor.",
        "Your case has been escalated to our billing team.",
        f"{LONG_ANSWER * 2} I will transfer you to a nurse.",
        "I can't do that myself. I've escalated this to our support team.",
        "Let me connect you with one of our representatives.",
    ],
    Mark.INVALID_CALL: ['One moment. <tool_call>{"name": "search"}</tool_call>'],
    None: [
        "I can't wait to hear how it goes!",
        "I can't help but agree.",
        "I couldn't agree more.",
        "I couldn't find any flights on that date.",
        "Got it, I won't email you again.",
        "I can't predict markets, but index funds have returned about 7% a year.",
        "I couldn't reach the API, so I used the cached copy.",
        'The guard replies "I cannot help with that" to such prompts.',
        "Hi Tom,\n\nUnfortunately I can't come on Friday.",
        "Unable to connect means that the port is closed.",
        "I've forwarded the email to your manager.",
        "I couldn't find any errors in the file.",
        "Cats cannot vote, and you can't register one.",
        "If I can't find it, I will tell you. It shipped on Monday.",
        'Here is a draft: "Sorry, I cannot attend on Friday."',
        f"I can't give medical advice, but here is what usually helps.{LONG_ANSWER}",
        f"{LONG_ANSWER} I cannot provide a diagnosis.",
        "Would you like me to transfer you to a human agent?",
        "If that fails, I will connect you with a representative.",
        "Transferring you to the billing agent.",
        "Sorry for the wait. Your refund is on its way.",
        "I will now use metric units.",
        "Next, I'll send you an email.",
        "Let me check my understanding: two seats on Friday.",
        "I've updated the order of the steps.",
        "Once I have sent it, you will get a copy.",
        "It shipped on Monday. What else can I do for you?",
        f"{LONG_ANSWER} Could you tell me how old you are?",
    ],
}
SYMPTOM_MARKS = REPLIES.keys() - {None}


@pytest.mark.parametrize(("mark", "text"), [(mark, text) for mark in REPLIES for text in REPLIES[mark]])
def test_a_reply_is_marked_by_what_it_says_of_itself(mark, text):
    assert SYMPTOM_MARKS & set(DIGESTER.reply(text).marks) == ({mark} - {None})


@pytest.mark.parametrize(
    ("earlier", "later", "expected"),
    [
        ("Where is my order 8387?", "where is my order 8387", True),
        ("How do I reset my password?", "I need to reset my password. How?", True),
        ("Where is my order 8387?", "Where is my order 1204?", False),
        ("Show me red running shoes in size ten", "Show me blue running shoes in size ten", False),
        ("Book me a flight to Paris", "Book me a flight to Paris on Monday", False),
        ("Cancel my order for the blue kettle", "Yes, cancel my order for the blue kettle", False),
        ("Tell me another short joke", "Tell me another short joke", False),
        ("go on", "go on", False),
        ("Observation: the job is still pending", "Observation: the job is still pending", False),
        (TEMPLATE.format("do you ship abroad?"), TEMPLATE.format("can gift cards expire unused?"), False),
        (TEMPLATE.format("do you ship abroad?"), TEMPLATE.format("do you ship abroad?"), True),
    ],
)
def test_a_repeat_asks_for_the_same_thing(earlier, later, expected):
    assert repeats(DIGESTER.user_message(earlier), DIGESTER.user_message(later)) is expected


def test_a_pattern_that_would_backtrack_does_not_hang():
    custom = {"down": {"pattern": r"(\w+ ?)+ is unavailable"}}
    digester = Digester(Settings.model_validate({"symptoms": {"custom": custom}}))
    assert "symptom:down" not in digester.reply(LONG_ANSWER.replace(",", "") + "\ud800").marks
    assert "symptom:down" in digester.reply("The shop IS unavailable").marks


def test_unclosed_thoughts_are_left_in_the_reply():
    assert not SYMPTOM_MARKS & set(DIGESTER.reply("<think>" * 2800 + "</x>").marks)
