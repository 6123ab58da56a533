"""An agent with a long system prompt, and its bill at Claude's list prices."""

from handrail import Agent, Workflow
from handrail.testing import tool_call

BEDROCK = "bedrock:global.anthropic.claude-sonnet-4-5-20250929-v1:0"
LIST_PRICES = 3, 0.30, 3.75, 15  # dollars per million uncached, read, written and output tokens
POLICY = "Obey the policy." * 1000  # 4,000 tokens


def get_record(number: int) -> str:
    return "A field. " * 90  # 200 tokens


def compute_bill(usages, prices=LIST_PRICES):
    return sum(count * price for usage in usages for count, price in zip(usage, prices, strict=True)) / 1e6


def run_agent(engine, providers, model=BEDROCK, turn_count=20, calls_per_turn=1, **options):
    """Return the run, and the server's counts of each call."""
    providers.usages = []
    providers.script = [
        [tool_call("get_record", number=turn * 100 + index) for index in range(calls_per_turn)]
        for turn in range(turn_count - 1)
    ] + ["Done."]
    options = {"instructions": POLICY, "tools": [get_record], "max_turns": 30, **options}
    run = engine.run(
        Workflow("audit", Agent("auditor", prompt="Audit {input}.", input=str, model=model, **options)), "A"
    )
    assert run.output == "Done.", run.error
    return run, providers.usages
