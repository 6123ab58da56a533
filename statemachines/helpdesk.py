"""A customer's chat with a general agent, who can hand over to a billing specialist or to a person."""

from datetime import timedelta

from functions.helpdesk import get_invoice, refund, track_parcel
from handrail import Agent, Budget, Conversation, HumanAgent, Workflow

general = Agent(
    "general",
    description="For parcels and general questions.",
    instructions="You help the customers of a web shop. Use your tools, and answer in one or two sentences.",
    tools=[track_parcel],
    max_turns=6,
    max_tokens=300,
    temperature=0,
)
billing = Agent(
    "billing",
    description="For invoices, payments and refunds.",
    instructions="You handle a web shop's invoices and refunds. Use your tools, and answer in one sentence.",
    tools=[get_invoice, refund],
    max_turns=6,
    max_tokens=300,
    temperature=0,
)
support_team = HumanAgent("support_team", roles=["support"], description="Only if the customer asks for one.")

helpdesk = Workflow(
    "helpdesk",
    Conversation(
        general,
        handoffs=[billing, support_team],
        idle_timeout=timedelta(days=7),
        budget=Budget(tokens=2_000_000),
        turn_budget=Budget(tokens=200_000),
    ),
)
