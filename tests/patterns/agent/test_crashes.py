import signal
import subprocess
import sys
import textwrap

from handrail import Agent, Budget, Context, Workflow
from handrail.schedulers.aws import executions
from handrail.testing import ScriptedModel, aws_moto, skip_time, tool_call
from handrail.testing.aws_lambda import Killed

WORKER = """
    import os, signal, sys
    from handrail import Agent, LocalEngine, Workflow
    from handrail.testing import ScriptedModel, tool_call

    def reply(request):
        turn = len(request.messages) // 2
        print("model", turn, flush=True)
        return tool_call("work", turn=turn) if turn < 3 else request.text

    def work(turn: int) -> str:
        if sys.argv[1:] == [str(turn)]:
            os.kill(os.getpid(), signal.SIGKILL)
        print("tool", turn, flush=True)
        return f"result{turn}"

    agent = Agent("worker", prompt="Work.", tools=[work], model=ScriptedModel(reply))
    print(*LocalEngine("runs.db").run(Workflow("work", agent), run_id="one").output.split())
"""


def test_agent_resumes_mid_conversation_after_a_kill(tmp_path):
    (tmp_path / "worker.py").write_text(textwrap.dedent(WORKER))
    killed, resumed = (
        subprocess.run([sys.executable, "worker.py", *fatal], cwd=tmp_path, capture_output=True, text=True)
        for fatal in (["2"], [])
    )
    assert killed.returncode == -signal.SIGKILL
    assert killed.stdout.splitlines() == ["model 0", "tool 0", "model 1", "tool 1", "model 2"]
    assert resumed.stdout.splitlines() == ["tool 2", "model 3", "Work. result0 result1 result2"]


def test_model_call_is_charged_in_full_after_a_crash(aws_engine):
    def raise_killed(request):
        skip_time(1000)  # expires the dead worker's lease
        raise Killed

    model = ScriptedModel(raise_killed, "done")
    agent = Agent("worker", prompt="Work.", model=model, max_tokens=600)
    run = aws_engine.run(Workflow("work", agent, budget=Budget(tokens=1000)))
    assert run.output == "done"
    first, second = model.requests
    assert second.max_tokens == 1000 - 600 - 2 * model.estimate_max_input_tokens(first)


def test_agent_runs_short_turns_in_one_invocation(aws_engine):
    def work(number: int) -> int:
        return number

    turns = ([tool_call("work", number=n), tool_call("work", number=-n)] for n in range(1, 5))
    agent = Agent("worker", prompt="Work.", tools=[work], model=ScriptedModel(*turns, "done"))
    assert aws_engine.run(Workflow("work", agent)).output == "done"
    assert len(aws_engine.lambdas.invocations) <= 2


def test_agent_rolls_over_executions_and_is_charged_exactly(aws_engine, monkeypatch):
    def work(number: int, ctx: Context) -> int:
        if number % 3 == 2:
            skip_time(50)  # so that the invocation has no time for many more turns
        return ctx.budget_left.calls if number == 8 else number

    monkeypatch.setattr(executions, "MAX_HOPS", 1)
    model = ScriptedModel(*(tool_call("work", number=n) for n in range(9)), lambda request: request.text)
    agent = Agent("worker", prompt="Work.", tools=[work], model=model, timeout=250)
    run = aws_engine.run(Workflow("work", agent, budget=Budget(calls=1000)))
    assert run.output.split() == ["Work.", *"01234567", "991"]
    assert len(aws_moto.list_executions()) > 1
