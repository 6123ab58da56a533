"""Bedrock's Converse API and Anthropic's Messages API."""

import re

import botocore.session
from botocore.exceptions import ParamValidationError
from botocore.validate import validate_parameters

from tests.support.providers.simulation import (
    REASONING_TEXT,
    RuleError,
    check_tool,
    compute_signature,
    require,
)

_CONVERSE = botocore.session.get_session().get_service_model("bedrock-runtime").operation_model("Converse")


def check_bounds(value, shape):
    """Check what botocore's validator leaves to the service: patterns, enums and upper bounds."""
    rules = shape.metadata
    if shape.type_name == "structure" and not shape.is_document_type:
        for name, member in value.items():
            check_bounds(member, shape.members[name])
    elif shape.type_name == "list":
        for item in value:
            check_bounds(item, shape.member)
    elif shape.type_name == "string":
        require(re.fullmatch(rules.get("pattern", "(?s).*"), value), f"{value} does not match its pattern")
        require(value in rules.get("enum", [value]), f"{value} is not in its enum")
        require(value.strip(), "text content blocks must be non-empty")
        require(len(value) <= rules.get("max", len(value)), f"{value} is too long")


def check_converse(body):
    try:
        validate_parameters({"modelId": "model", **body}, _CONVERSE.input_shape)
    except ParamValidationError as error:
        raise RuleError(str(error)) from None
    check_bounds(body, _CONVERSE.input_shape)
    pending_ids = []
    for index, message in enumerate(body["messages"]):
        require(message["role"] == ("user", "assistant")[index % 2], "roles must alternate")
        require(blocks := message["content"], "a message must have content")
        result_ids = [block["toolResult"]["toolUseId"] for block in blocks if "toolResult" in block]
        require(result_ids == pending_ids, "each toolUse needs a toolResult in the next message")
        pending_ids = [block["toolUse"]["toolUseId"] for block in blocks if "toolUse" in block]
        require(len(set(pending_ids)) == len(pending_ids), "toolUse ids must be unique")
        require(not pending_ids or "toolConfig" in body, "toolConfig must be defined with toolUse blocks")


def check_claude_settings(model, thinking, temperature, max_tokens):
    """Return whether the model reasons."""
    is_current = re.search(r"claude-\w+-5", model) is not None
    is_thinking = thinking["type"] != "disabled" if thinking else is_current
    require(temperature is None or not (is_current or is_thinking), "temperature is not supported")
    require(max_tokens > (thinking or {}).get("budget_tokens", 0), "max_tokens must exceed budget_tokens")
    return is_thinking


def sign_thinking(model, prefix):
    """Claude 5.5 and later bind a thinking block to the conversation before it."""
    return compute_signature(model, REASONING_TEXT, prefix if "-5-5" in model else None)


def respond_to_converse(server, model, body):
    check_converse(body)
    config, tools = body["inferenceConfig"], body.get("toolConfig", {}).get("tools", [])
    thinking = body.get("additionalModelRequestFields", {}).get("thinking")
    is_thinking = check_claude_settings(model, thinking, config.get("temperature"), config["maxTokens"])
    blocks, cache_points = [], []
    for block in [*tools, *body.get("system", ()), *(b for m in body["messages"] for b in m["content"])]:
        if "cachePoint" in block:
            cache_points.append(len(blocks))
            continue
        if tool := block.get("toolSpec"):
            check_tool(tool["name"], tool["inputSchema"]["json"])
        if "reasoningContent" in block:
            expected = {"text": REASONING_TEXT, "signature": sign_thinking(model, blocks)}
            require(block["reasoningContent"] == {"reasoningText": expected}, "invalid signature")
            server.reasoning_count += 1
        blocks.append(block)
    names = [tool["toolSpec"]["name"] for tool in tools if "toolSpec" in tool]
    turn = server.generate(names, config["maxTokens"], is_reasoning=is_thinking)
    reasoning = {"text": REASONING_TEXT, "signature": sign_thinking(model, blocks)}
    content = [{"reasoningContent": {"reasoningText": reasoning}}] * is_thinking
    content += [{"text": turn.text}] * bool(turn.text)
    content += [
        {"toolUse": {"toolUseId": id, "name": name, "input": input}} for id, name, input in turn.calls
    ]
    uncached, read, written = server.cache.apply(model, blocks, cache_points)
    server.usages.append((uncached, read, written, turn.output_tokens))
    return {
        "output": {"message": {"role": "assistant", "content": content}},
        "stopReason": "max_tokens" if turn.is_truncated else "tool_use" if turn.calls else "end_turn",
        "usage": {
            "inputTokens": uncached,
            "cacheReadInputTokens": read,
            "cacheWriteInputTokens": written,
            "outputTokens": turn.output_tokens,
        },
    }


def _list_blocks(content):
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def respond_to_messages(server, body):
    model, tools = body["model"], body.get("tools", [])
    is_thinking = check_claude_settings(
        model, body.get("thinking"), body.get("temperature"), body["max_tokens"]
    )
    for tool in tools:
        check_tool(tool["name"], tool["input_schema"])
    contents = [block for message in body["messages"] for block in _list_blocks(message["content"])]
    call_ids = [block["id"] for block in contents if block["type"] == "tool_use"]
    require(
        call_ids == [b["tool_use_id"] for b in contents if b["type"] == "tool_result"], "unpaired tool_use"
    )
    blocks, cache_points = [], []
    for block in [*tools, *_list_blocks(body.get("system") or []), *contents]:
        require(block.get("text", "-").strip(), "text content blocks must be non-empty")
        if block.get("type") == "thinking":
            expected = REASONING_TEXT, sign_thinking(model, blocks)
            require((block["thinking"], block["signature"]) == expected, "invalid signature")
            server.reasoning_count += 1
        blocks.append({key: value for key, value in block.items() if key != "cache_control"})
        cache_points += [len(blocks)] * ("cache_control" in block)
    cache_points += [len(blocks)] * ("cache_control" in body)
    names = [] if body.get("tool_choice", {}).get("type") == "none" else [tool["name"] for tool in tools]
    turn = server.generate(names, body["max_tokens"], is_reasoning=is_thinking)
    thinking = {"type": "thinking", "thinking": REASONING_TEXT, "signature": sign_thinking(model, blocks)}
    content = [thinking] * is_thinking + [{"type": "text", "text": turn.text}] * bool(turn.text)
    content += [
        {"type": "tool_use", "id": id, "name": name, "input": input} for id, name, input in turn.calls
    ]
    uncached, read, written = server.cache.apply(model, blocks, cache_points)
    server.usages.append((uncached, read, written, turn.output_tokens))
    return {
        "id": "msg_1",
        "type": "message",
        "role": "assistant",
        "model": model,
        "content": content,
        "stop_reason": "max_tokens" if turn.is_truncated else "tool_use" if turn.calls else "end_turn",
        "usage": {
            "input_tokens": uncached,
            "cache_read_input_tokens": read,
            "cache_creation_input_tokens": written,
            "output_tokens": turn.output_tokens,
        },
    }
