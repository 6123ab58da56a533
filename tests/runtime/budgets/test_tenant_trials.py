import json
import os
import subprocess
import sys
import threading
from collections import Counter, defaultdict
from random import Random

import pytest

from tests.runtime.budgets import tenant_trials
from tests.support.model_server import build_openai_reply

BATCHES = (
    [range(first, first + 50) for first in range(0, 200, 50)]
    if os.environ.get("HANDRAIL_CHAOS")
    else [range(3)]
)


@pytest.mark.parametrize("seeds", BATCHES, ids=lambda seeds: f"from{seeds.start}")
def test_tenant_budget_is_never_exceeded_across_processes_and_kills(server, tmp_path, seeds):
    """The server counts, and charges its own errors and the calls whose clients have died."""
    usages, lock = defaultdict(list), threading.Lock()

    def respond(body):
        prompt = next(message["content"] for message in body["messages"] if message["role"] == "user")
        seed, tenant = prompt.split()
        cap, size = body["max_tokens"], len(json.dumps([body["messages"], body["tools"]]))
        with lock:
            calls = usages[int(seed), tenant]
            random = Random(f"{prompt} {len(calls)}")
            tokens = size // (1 + int(seed) % 4), random.choice([cap, random.randint(1, cap)])
            calls.append(tokens)
        if random.random() < 0.1:
            return 500, {}, {}
        call = "work", json.dumps({"value": random.randrange(10**6)})
        return build_openai_reply(calls=[call], tokens=tokens, finish="tool_calls")

    server.respond = respond
    command = [sys.executable, tenant_trials.__file__, tmp_path / "runs.db", *map(str, seeds)]
    driver = subprocess.run(command, capture_output=True, text=True, timeout=300 + 20 * len(seeds))
    assert driver.returncode == 0, driver.stderr
    outcomes = [json.loads(line) for line in driver.stdout.splitlines()]
    fractions = []
    for seed in seeds:
        stops = {outcome["stop"] for outcome in outcomes if outcome["seed"] == seed} - {"killed"}
        assert stops, seed
        assert stops <= ({"waiting", "BudgetExceededError"} if seed % 2 else {"BudgetExceededError"}), seed
        measure, limit = tenant_trials.choose_limit(seed)
        for tenant in tenant_trials.TENANTS:
            calls = usages[seed, tenant]
            input_tokens, output_tokens = (sum(call[index] for call in calls) for index in (0, 1))
            input_price, output_price = tenant_trials.PRICES
            spent = {
                "tokens": input_tokens + output_tokens,
                "calls": len(calls),
                "dollars": (input_tokens * input_price + output_tokens * output_price) / 1e6,
            }
            assert spent[measure] <= limit, (seed, tenant)
            fractions.append(spent[measure] / limit)
    stop_counts = Counter(outcome["stop"] for outcome in outcomes)
    print(dict(stop_counts), f"spent: mean {sum(fractions) / len(fractions):.0%}, max {max(fractions):.0%}")
    assert stop_counts["killed"] > 0
    assert max(fractions) > 0.5
