"""Generates random nestings of patterns."""

from hypothesis import strategies as st

from handrail import Chain
from tests.chaos import builders

LEAVES = ["add", "agent", "loop", "approval", "event", "sleep", "lifecycle"]
WRAPPERS = [
    "agent", "budgeted", "delegate", "intents", "loop", "parallel", "refine", "rescued", "router", "swarm",
]  # fmt: skip


def generate_trees(depth):
    leaves = st.tuples(st.sampled_from(LEAVES))
    if not depth:
        return leaves
    inner = generate_trees(depth - 1)
    return st.tuples(st.sampled_from(WRAPPERS), inner) | st.tuples(st.just("chain"), inner, leaves)


def build(tree, numbers):
    kind, *inner = tree
    flows = [build(each, numbers) for each in inner]
    return (
        Chain(*flows)
        if kind == "chain"
        else getattr(builders, f"build_{kind}")(f"{kind}{next(numbers)}", *flows)
    )
