"""What the simulated providers share: scripted turns, signatures, schema rules and the prompt cache."""

import json
import re
from dataclasses import dataclass, field
from hashlib import sha256

REASONING_TEXT, REASONING_TOKENS = "Check the tools first.", 1500
_MIN_CACHE_TOKENS, _MAX_CACHE_POINTS, _LOOKBACK_BLOCKS = 1024, 4, 20


class RuleError(Exception):
    """A request breaks a provider's rule. The server answers with HTTP 400."""


def require(condition, message):
    if not condition:
        raise RuleError(message)


def count_tokens(value):
    return len(json.dumps(value)) // 4


def compute_signature(*values):
    return sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()


@dataclass
class Turn:
    """The model's output. `calls` are (id, name, arguments)."""

    text: str = ""
    calls: list = field(default_factory=list)
    output_tokens: int = 0
    is_truncated: bool = False


def check_tool(name, schema):
    """Check the rules for a tool that at least one provider has."""
    require(re.fullmatch(r"[A-Za-z_][A-Za-z0-9_-]{0,63}", name), f"invalid tool name {name}")
    require(schema.get("type") == "object" and "properties" in schema, "a tool schema must be an object")
    require(not schema.keys() & {"anyOf", "oneOf", "allOf", "enum", "not", "$ref"}, "combinator at top level")
    require(all(re.fullmatch(r"[A-Za-z0-9_.-]{1,64}", key) for key in schema["properties"]), "property key")
    pending = [schema]
    while pending:
        node = pending.pop()
        if isinstance(node, dict):
            require(node.get("type") != "array" or node.keys() & {"items", "prefixItems"}, "missing items")
            if reference := node.get("$ref"):
                require(reference.removeprefix("#/$defs/") in schema.get("$defs", ()), "unresolved $ref")
        if isinstance(node, dict | list):
            pending += node.values() if isinstance(node, dict) else node


class PromptCache:
    """Claude's prompt cache, as Bedrock and Anthropic document it. Nothing expires during a test."""

    def __init__(self):
        self.digests = set()

    def apply(self, model, blocks, cache_points):
        """Return the (uncached, read, written) tokens. A cache point is a prefix length of `blocks`."""
        require(len(cache_points) <= _MAX_CACHE_POINTS, "at most 4 cache points are allowed")
        digests, totals = [model], [0]
        for block in blocks:
            digests.append(compute_signature(digests[-1], block))
            totals.append(totals[-1] + count_tokens(block))
        cache_points = [point for point in cache_points if totals[point] >= _MIN_CACHE_TOKENS]
        candidates = (
            end for point in cache_points for end in range(max(point - _LOOKBACK_BLOCKS, 0), point + 1)
        )
        read_tokens = max((totals[end] for end in candidates if digests[end] in self.digests), default=0)
        cached_tokens = totals[max(cache_points, default=0)]
        self.digests.update(digests[point] for point in cache_points)
        return totals[-1] - cached_tokens, read_tokens, cached_tokens - read_tokens
