"""Chat Completions and the Responses API, with the rules of OpenAI's reasoning models and of DeepSeek."""

import json

from tests.support.providers.simulation import (
    REASONING_TEXT,
    check_tool,
    compute_signature,
    count_tokens,
    require,
)


def _check_openai_settings(body):
    """Return whether the model is one of OpenAI's that reason by default."""
    is_reasoning = body["model"].startswith(("gpt-5.6", "gpt-6"))
    require(not (is_reasoning and "temperature" in body), "Unsupported parameter: temperature")
    require(not (is_reasoning and "max_tokens" in body), "Use 'max_completion_tokens' instead")
    return is_reasoning


def respond_to_chat(server, body):
    tools, messages = [tool["function"] for tool in body.get("tools", ())], body["messages"]
    is_reasoning, is_deepseek = _check_openai_settings(body), "deepseek" in body["model"]
    require(not (is_reasoning and tools), "Function tools with reasoning need /v1/responses")
    for tool in tools:
        check_tool(tool["name"], tool["parameters"])
    call_ids = [call["id"] for message in messages for call in message.get("tool_calls", ())]
    require(call_ids == [m["tool_call_id"] for m in messages if m["role"] == "tool"], "unpaired tool_calls")
    for message in messages:
        if is_deepseek and message.get("tool_calls"):
            require("reasoning_content" in message, "Missing reasoning_content in the assistant message")
        server.reasoning_count += message.get("reasoning_content") == REASONING_TEXT
    names = [] if body.get("tool_choice") == "none" else [tool["name"] for tool in tools]
    max_tokens = body.get("max_completion_tokens") or body["max_tokens"]
    turn = server.generate(names, max_tokens, is_reasoning=is_reasoning or is_deepseek)
    calls = [
        {"id": id, "type": "function", "function": {"name": name, "arguments": json.dumps(arguments)}}
        for id, name, arguments in turn.calls
    ]
    message = {"role": "assistant", "content": turn.text or None, "tool_calls": calls or None}
    if is_deepseek:
        message["reasoning_content"] = REASONING_TEXT
    finish_reason = "length" if turn.is_truncated else "tool_calls" if calls else "stop"
    return {
        "id": "chat_1",
        "object": "chat.completion",
        "created": 1,
        "model": body["model"],
        "choices": [{"index": 0, "message": message, "finish_reason": finish_reason}],
        "usage": {"prompt_tokens": count_tokens(body), "completion_tokens": turn.output_tokens},
    }


def respond_to_responses(server, body):
    tools, items, is_reasoning = body.get("tools", ()), body["input"], _check_openai_settings(body)
    for tool in tools:
        check_tool(tool["name"], tool["parameters"])
    call_ids, result_ids = (
        [item["call_id"] for item in items if item.get("type") == kind]
        for kind in ("function_call", "function_call_output")
    )
    require(call_ids == result_ids, "No tool output found for function call")
    reasoning_ids = {item["id"] for item in items if item.get("type") == "reasoning"}
    for item in items:
        if item.get("type") == "reasoning":
            expected = compute_signature(body["model"], item["id"])
            require(item.get("encrypted_content") == expected, "Items are not persisted when store is false")
            server.reasoning_count += 1
        elif item.get("type") == "function_call" and item.get("id"):
            require(item["id"].split("-")[1] in reasoning_ids, "function_call without its reasoning item")
    names = [] if body.get("tool_choice") == "none" else [tool["name"] for tool in tools]
    turn = server.generate(names, body["max_output_tokens"], is_reasoning=is_reasoning)
    reasoning = {"type": "reasoning", "id": f"rs_{len(server.bodies)}", "summary": []}
    if "reasoning.encrypted_content" in body.get("include", ()):
        reasoning["encrypted_content"] = compute_signature(body["model"], reasoning["id"])
    content = [{"type": "output_text", "text": turn.text, "annotations": []}]
    message = {
        "type": "message",
        "id": "msg_1",
        "role": "assistant",
        "status": "completed",
        "content": content,
    }
    output = [reasoning] * is_reasoning + [message] * bool(turn.text)
    output += (
        {
            "type": "function_call",
            "id": f"fc_{id}-{reasoning['id']}",
            "call_id": id,
            "name": name,
            "arguments": json.dumps(arguments),
        }
        for id, name, arguments in turn.calls
    )
    return {
        "id": "resp_1",
        "object": "response",
        "created_at": 1,
        "model": body["model"],
        "status": "incomplete" if turn.is_truncated else "completed",
        "incomplete_details": {"reason": "max_output_tokens"} if turn.is_truncated else None,
        "output": output,
        "usage": {"input_tokens": count_tokens(body), "output_tokens": turn.output_tokens},
    }
