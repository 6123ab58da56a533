"""The peers' side of `aws_cost`. LangGraph runs in one Lambda invocation, with each step durable."""

import os
from typing import Annotated, TypedDict

import boto3
from agent import append_messages
from langchain_core.messages import AIMessage, HumanMessage
from langgraph.channels import DeltaChannel
from langgraph.graph import END, START, StateGraph
from langgraph.graph.message import add_messages
from langgraph.prebuilt import ToolNode, tools_condition
from langgraph_checkpoint_aws import DynamoDBSaver

from handrail.aws_clients import get_client
from handrail.engines.prices import Usage
from handrail.runtime.plan import Profile
from handrail.testing.aws_usage import Meter

DURABLE_OPERATION_DOLLARS, DURABLE_GB_DOLLARS = 8e-6, 0.25
THREAD = {"configurable": {"thread_id": "run"}, "recursion_limit": 100}
CHANNELS = {"add_messages": lambda: add_messages, "DeltaChannel": lambda: DeltaChannel(append_messages)}


def meter_graph(engine, builder, inputs):
    """Return the usage of one invocation for each of `inputs`, with the checkpoints compressed."""
    table = f"checkpoints-{os.urandom(4).hex()}"
    get_client("dynamodb").create_table(
        TableName=table,
        KeySchema=[{"AttributeName": "PK", "KeyType": "HASH"}, {"AttributeName": "SK", "KeyType": "RANGE"}],
        AttributeDefinitions=[{"AttributeName": key, "AttributeType": "S"} for key in ("PK", "SK")],
        BillingMode="PAY_PER_REQUEST",
    )
    saver = DynamoDBSaver(table, session=boto3.Session(), enable_checkpoint_compression=True)
    graph = builder.compile(checkpointer=saver)
    with Meter(engine, everyone=True) as meter:
        for value in inputs:
            graph.invoke(value, THREAD, durability="sync")
    usage = meter.compute_usage()
    for _ in inputs:
        usage.invoke()
    usage.compute(Profile.memory, meter.requests)
    return usage


def meter_chain(engine, text, step_count):
    """Meter a chain in its cheapest form, in which a node returns only what it changed."""
    builder = StateGraph(TypedDict("State", {"text": str, "count": int}))
    names = [f"step_{n}" for n in range(step_count)]
    builder.add_sequence([(name, lambda state: {"count": state["count"] + 1}) for name in names])
    builder.add_edge(START, names[0]).add_edge(names[-1], END)
    return meter_graph(engine, builder, [{"text": text, "count": 0}])


def create_message_graph(channel, call_model):
    builder = StateGraph(TypedDict("State", {"messages": Annotated[list, CHANNELS[channel]()]}))
    return builder.add_node("model", call_model).add_edge(START, "model")


def meter_agent(engine, channel, tool, turn_count):
    def call_model(state):
        page = len(state["messages"]) // 2
        call = {"id": f"call{page}", "name": tool.__name__, "args": {"page": page}}
        return {
            "messages": [AIMessage("done") if page + 1 == turn_count else AIMessage("", tool_calls=[call])]
        }

    builder = create_message_graph(channel, call_model).add_node("tools", ToolNode([tool]))
    builder.add_conditional_edges("model", tools_condition).add_edge("tools", "model")
    return meter_graph(engine, builder, [{"messages": [HumanMessage("Read.")]}])


def meter_chat(engine, channel, questions, replies):
    remaining = iter(replies)
    builder = create_message_graph(channel, lambda state: {"messages": [AIMessage(next(remaining))]})
    return meter_graph(engine, builder, [{"messages": [HumanMessage(text)]} for text in questions])


def estimate_durable_functions_dollars(text, step_count):
    """Calculated from list prices: one operation and one checkpoint call a step."""
    usage = Usage()
    usage.invoke()
    usage.compute(Profile.memory, step_count)
    return usage.dollars + step_count * (DURABLE_OPERATION_DOLLARS + len(text) / 2**30 * DURABLE_GB_DOLLARS)
