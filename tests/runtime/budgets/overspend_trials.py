"""Runs seeded trials of agents that never stop by themselves, in workers that kill themselves part way."""

import gc
import json
import os
import signal
import sys
from itertools import count
from random import Random

from handrail import Agent, Budget, LocalEngine, Workflow
from handrail.models.openai import OpenAIModel

TRIALS = 200 if os.environ.get("HANDRAIL_CHAOS") else 20


def generate_limits(seed):
    random = Random(seed)
    choices = [{"tokens": random.randint(4000, 9000)}, {"calls": random.randint(4, 10)}]
    if seed % 10 == 0:  # large enough for agents to reserve several turns at a time
        return {"calls": random.randint(55, 70)}
    return [*choices, {"dollars": random.uniform(0.02, 0.05)}][seed % 3]


class DoomedModel(OpenAIModel):
    """The worker dies at crash point number `fatal`: before a call, after one, or inside a tool."""

    fatal, moments = -1, count()

    def moment(self):
        if next(self.moments) == self.fatal:
            os.kill(os.getpid(), signal.SIGKILL)

    def complete(self, request):
        self.moment()
        reply = super().complete(request)
        self.moment()
        return reply


def trial(seed, model):
    def process_value(value: int) -> int:
        model.moment()
        return value

    def build_agent(name, *tools, **options):
        options = {"max_turns": 1000, "max_tokens": 300, "attempts": 20, "backoff": 0, **options}
        return Agent(name, prompt="Go on with {input}.", input=int, tools=tools, model=model, **options)

    helpers = (
        build_agent("free", process_value),
        build_agent("limited", process_value, budget=Budget(calls=3)),
    )
    budget = Budget(**generate_limits(seed), prices={model.name: (3, 15)})
    return Workflow("trial", build_agent("boss", process_value, *helpers), budget=budget)


def main(directory):
    model = DoomedModel(str(TRIALS))
    with LocalEngine(f"{directory}/warm.db") as engine:  # so that no worker has to import anything
        engine.run(trial(TRIALS, model), 0)
    gc.freeze()
    for seed in range(TRIALS):
        random, model = Random(seed), DoomedModel(str(seed))
        workflow = trial(seed, model)
        deaths = [random.randint(1, 8 if seed % 10 else 60) for _ in range(random.choice([0, 1, 1, 2]))]
        for kills, fatal in enumerate([*deaths, -1]):
            if not (worker := os.fork()):
                model.fatal, model.moments = fatal, count()
                with LocalEngine(f"{directory}/runs.db") as engine:
                    error = engine.run(workflow, 0, run_id=str(seed)).error
                print(json.dumps({"kills": kills, "error": error.type}), flush=True)
                os._exit(0)
            code = os.waitstatus_to_exitcode(os.waitpid(worker, 0)[1])
            assert code in (0, -signal.SIGKILL), f"trial {seed} broke"
            if code == 0:
                break


if __name__ == "__main__":
    main(sys.argv[1])
