"""The conversation in the store samples. It is apart from the others, since release 0.1.0 imports those."""

from handrail import Agent, Conversation, Workflow, tool
from handrail.testing import ScriptedModel, tool_call
from tests.chaos.sample_workflows import create_approval, double_number

LONG_TEXT = "word " * 300


def answer_request(request):
    last = request.messages[-1]
    if request.system.startswith("Summarize"):
        return "The summary."
    if last.has_tool_results:
        return last.text.split()[-1]
    if last.text == "Double 21":
        return tool_call("double_number", n=21)
    return f"After {request.messages[0].text.split()[-1]}"


CONVERSATION = Workflow(
    "conversation",
    Conversation(
        Agent(
            "clerk",
            tools=[tool(double_number, approval=create_approval())],
            model=ScriptedModel(answer_request),
        ),
        idle_timeout=None,
        max_history_tokens=300,
    ),
)
EXPECTED_TEXTS = {
    "conversation": ["Hello", "After Hello", LONG_TEXT, "After summary.", "Bye", "After summary."],
    "pending_conversation": ["Double 21", LONG_TEXT, "After summary.", "42", "Bye", "After summary."],
}
