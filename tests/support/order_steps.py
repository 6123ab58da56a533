"""Small steps from which the AWS tests build workflows."""

from typing import Literal

from handrail import step


def build_increment_step(name, log=None, **options):
    def add(n: int) -> int:
        if log is not None:
            log.append(name)
        return n + 1

    return step(add, name=name, **options)


def parity(n: int) -> Literal["even", "odd"]:
    return "odd" if n % 2 else "even"


def list_invocations(engine, profile):
    return [invocation for invocation in engine.lambdas.invocations if invocation.profile == profile]


def is_record(call, seq):
    item = call.parameters.get("Item", {})
    return call.operation == "PutItem" and "header" in item and item["seq"]["N"] == str(seq)
