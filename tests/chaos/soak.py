"""Executes many runs in one process, and reports its memory use at five intervals."""

import gc
import itertools
import json
import sys
from pathlib import Path

import psutil

from handrail import LocalEngine
from handrail.testing import ScriptedModel
from tests.chaos import execution_log
from tests.chaos.killed_workers import NAMES, WORKFLOWS
from tests.chaos.scenarios import SCENARIOS

if __name__ == "__main__":
    engine, runs = LocalEngine(Path(sys.argv[1], "runs.db")), int(sys.argv[2])
    engine.store._database._writer.execute("PRAGMA synchronous=OFF")
    execution_log.record_execution = lambda action: None
    models = [each for each in gc.get_objects() if isinstance(each, ScriptedModel)]
    names = itertools.cycle(NAMES)
    for number in range(1, runs + 1):
        name = "express" if number % 20 and number > len(NAMES) else next(names)
        run = engine.run(WORKFLOWS[name], 0)
        while run.status != SCENARIOS[name].final_status:
            SCENARIOS[name].send_signal(engine, run)
            run = engine.get(run.id)
        for model in models:
            model.requests.clear()
        if number % (runs // 5) == 0:
            sys._clear_internal_caches()  # it keeps the names of up to 4,096 attributes
            gc.collect()
            resident = psutil.Process().memory_info().rss // 1024  # getrusage starts at the parent's peak
            print(json.dumps([number, sys.getallocatedblocks(), resident]), flush=True)
