"""Runs a scenario once for each request at which a fault can be injected."""

from tests.chaos.driver import run_scenario
from tests.chaos.harnesses import FaultInjector, expire_lease
from tests.chaos.sampling import create_rng
from tests.chaos.scenarios import SCENARIOS


def run_with_faults(harness, name, fault, max_faults=None, scenario=None):
    """Return the number of injected faults. `max_faults` limits the sample of request indexes."""
    scenario, rng = scenario or SCENARIOS[name], create_rng(name, fault)
    expected = run_scenario(harness, scenario, counter := FaultInjector(fault))
    fault_count, problems = 0, []
    sample_size = min(max_faults or counter.count, counter.count)
    for request_index in sorted(rng.sample(range(counter.count), sample_size)):
        uses_sweeper = rng.random() < 0.5
        injector = FaultInjector(fault, request_index, *([] if uses_sweeper else [expire_lease]))
        try:
            result = run_scenario(harness, scenario, injector, uses_sweeper=uses_sweeper)
            differences = [pair for pair in zip(result, expected, strict=True) if pair[0] != pair[1]]
            assert not differences, differences
        except Exception as error:
            location = f"{fault} request {request_index}, {uses_sweeper=}"
            problems.append(f"{location}: {injector.injected_request}\n{error!r:.900}")
        fault_count += bool(injector.injected_request)
    assert not problems, "\n\n".join(problems)
    return fault_count
