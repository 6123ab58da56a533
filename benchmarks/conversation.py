"""The overhead of one chat turn, and how a conversation's storage and time grow with its turns.

A model answers each 200-byte message at once with 200 bytes. Both libraries write to SQLite in WAL mode with
synchronous=FULL, and commit the message before the model is called. Handrail also reserves and settles a
budget. The comparison is without compaction, so that each model gets the whole history.
"""

import argparse
import gc
import os
import sqlite3
import tempfile
import time
import warnings
from collections.abc import Callable, Sequence
from contextlib import closing
from pathlib import Path
from statistics import median
from typing import Annotated, Any, TypedDict
from uuid import uuid4

from harness import format_duration, print_report

from handrail import Agent, Conversation, LocalEngine, Workflow
from handrail.models.base import Model, Reply, Request

TEXT = "word " * 40
Chat = Callable[[], object]  # sends one message and waits for the reply


class InstantModel(Model):
    name = "scripted"

    def complete(self, request: Request) -> Reply:
        return Reply(TEXT, input_tokens=50 * len(request.messages), output_tokens=50)


def build_workflow(max_history_tokens: int | None) -> Workflow:
    return Workflow(
        "chat", Conversation(Agent("clerk", model=InstantModel()), max_history_tokens=max_history_tokens)
    )


def open_handrail(path: Path) -> Callable[[], Chat]:
    engine, workflow = LocalEngine(path), build_workflow(10**9)

    def start_chat() -> Chat:
        run_id = engine.run(workflow, None).id
        return lambda: engine.send(run_id, "message", TEXT)

    return start_chat


def open_langgraph(path: Path, *, is_delta: bool) -> Callable[[], Chat]:
    from langchain_core.messages import AIMessage, HumanMessage
    from langgraph.channels import DeltaChannel
    from langgraph.checkpoint.sqlite import SqliteSaver
    from langgraph.graph import START, StateGraph, add_messages

    def append_messages(messages: list[Any], writes: Sequence[list[Any]]) -> list[Any]:
        return [*messages, *(message for write in writes for message in write)]

    channel = DeltaChannel(append_messages) if is_delta else add_messages
    builder = StateGraph(TypedDict("State", {"messages": Annotated[list, channel]}))
    builder.add_node("model", lambda state: {"messages": [AIMessage(TEXT)]}).add_edge(START, "model")
    connection = sqlite3.connect(path, check_same_thread=False)
    connection.executescript("PRAGMA journal_mode=WAL; PRAGMA synchronous=FULL")
    graph = builder.compile(checkpointer=SqliteSaver(connection))

    def start_chat() -> Chat:
        config = {"configurable": {"thread_id": uuid4().hex}}
        return lambda: graph.invoke({"messages": [HumanMessage(TEXT)]}, config, durability="sync")

    return start_chat


def compare_turns(directory: Path, turn_count: int, chat_count: int) -> None:
    """Print the mean time of a turn, in the median of `chat_count` chats whose turns are interleaved."""
    contenders = {
        "Handrail": open_handrail(directory / "handrail.db"),
        "LangGraph, add_messages": open_langgraph(directory / "messages.db", is_delta=False),
        "LangGraph, DeltaChannel": open_langgraph(directory / "delta.db", is_delta=True),
    }
    for start_chat in contenders.values():
        start_chat()()
    samples: dict[tuple[str, str], list[float]] = {}
    for _ in range(chat_count):
        gc.collect()
        chats = {name: start_chat() for name, start_chat in contenders.items()}
        totals = {(clock, name): 0.0 for clock in ("elapsed", "processor") for name in chats}
        for _ in range(turn_count // 10):
            for name, send_message in chats.items():
                started, cpu_started = time.perf_counter(), time.process_time()
                for _ in range(10):
                    send_message()
                totals["elapsed", name] += time.perf_counter() - started
                totals["processor", name] += time.process_time() - cpu_started
        for key, seconds in totals.items():
            samples.setdefault(key, []).append(seconds / turn_count)
    for clock in ("elapsed", "processor"):
        seconds = {name: median(samples[clock, name]) for name in contenders}
        print_report(f"One turn of {turn_count:,}, {clock} time", seconds)


def measure_store_bytes(path: Path) -> int:
    with closing(sqlite3.connect(path)) as connection:
        return int(
            connection.execute(
                "SELECT page_count * page_size FROM pragma_page_count, pragma_page_size"
            ).fetchone()[0]
        )


def send_in_new_process(path: Path, workflow: Workflow) -> float:
    """Return the processor time of a turn in a forked child. The parent has never seen the conversation."""
    reader, writer = os.pipe()
    if not (process_id := os.fork()):
        with LocalEngine(path, [workflow]) as engine:
            started = time.process_time()
            engine.send("chat", "message", TEXT)
            os.write(writer, repr(time.process_time() - started).encode())
        os._exit(0)
    os.close(writer)
    with os.fdopen(reader) as pipe:
        seconds = float(pipe.read())
    os.waitpid(process_id, 0)
    return seconds


def measure_growth(directory: Path, turn_count: int) -> None:
    """Print the processor time and bytes of a turn in each quarter of a chat that is compacted."""
    workflow, path = build_workflow(4000), directory / "growth.db"
    with LocalEngine(directory / "imports.db") as engine:
        engine.send(engine.run(workflow, TEXT).id, "message", TEXT)
    with LocalEngine(path) as engine:
        engine.run(workflow, None, run_id="chat")
    print(f"\n{turn_count:,} turns with max_history_tokens=4000, each in a new process")
    for quarter in range(4):
        previous_bytes, size = measure_store_bytes(path), turn_count // 4
        seconds = sum(send_in_new_process(path, workflow) for _ in range(size)) / size
        turn_bytes = (measure_store_bytes(path) - previous_bytes) / size
        first, last = quarter * size + 1, (quarter + 1) * size
        print(f"  turns {first:>4} to {last:>4}: {format_duration(seconds)}, {turn_bytes:,.0f} bytes")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--directory", help="directory for the stores, on the disk to measure")
    parser.add_argument("--turns", type=int, default=200, help="the length of the long chat (default: 200)")
    options = parser.parse_args()
    warnings.filterwarnings("ignore", ".*use of fork")  # the other threads are idle workers
    with tempfile.TemporaryDirectory(dir=options.directory) as directory:
        measure_growth(Path(directory), options.turns)
    for turn_count, chat_count in ((10, 21), (options.turns, 1)):
        with tempfile.TemporaryDirectory(dir=options.directory) as directory:
            compare_turns(Path(directory), turn_count, chat_count)


if __name__ == "__main__":
    main()
