"""Agents, tools and checks for tests of conversations."""

from handrail import Actor, Agent, Approval, Context, Conversation, HumanAgent, UserMessage, Workflow, tool
from handrail.models.base import ToolCall, ToolResult
from handrail.runtime.events import hash_key
from handrail.runtime.plan import Signal

ALICE, BOB = Actor("alice", ("customer",)), Actor("bob", ("customer",))
OPERATOR = Actor("operator-1", ("support",))
SUPPORT = HumanAgent("support", roles=["support"])


def track(order: int, ctx: Context) -> str:
    """Find a parcel."""
    return f"order {order} of {ctx.user.id} is in Leeds"


def refund(amount: int, ctx: Context) -> str:
    """Refund an amount."""
    return f"refunded {amount} to {ctx.user.id}"


def is_large(arguments: dict) -> bool:
    return arguments["amount"] > 100


APPROVED_REFUND = tool(refund, approval=Approval("large", roles=["manager"], when=is_large))
CLERK_AGENT = Agent("clerk", instructions="You are the clerk.", tools=[track, APPROVED_REFUND], backoff=0)
BILLING_AGENT = Agent("billing", instructions="You do billing.", description="Knows invoices.")


def build_chat(agent=CLERK_AGENT, **options):
    return Workflow("chat", Conversation(agent, **options))


def build_signal(text, key=None, interrupt=False):
    message = UserMessage(text=text, interrupt=interrupt)
    return Signal("message", ALICE, {"key": key and hash_key(key), "payload": message.model_dump()})


def echo(request):
    return f"re: {request.messages[-1].text}"


def list_texts(run):
    return [message.text for message in run.messages]


def check_requests(model):
    """Assert the strictest providers' rules: roles alternate, and each call is followed by its result."""
    for request in model.requests:
        roles = [message.role for message in request.messages]
        assert roles == ["user", "assistant"] * (len(roles) // 2) + ["user"]
        expected_ids, all_ids = [], []
        for message in request.messages:
            assert [b.call_id for b in message.content if isinstance(b, ToolResult)] == expected_ids
            expected_ids = [block.id for block in message.content if isinstance(block, ToolCall)]
            all_ids += expected_ids
        assert len(set(all_ids)) == len(all_ids)
