"""Splits each provider's complete response into the events of its streaming protocol."""

import json
import re
import struct
import zlib


def split_text(text):
    return re.findall(r".{1,4}", text, re.DOTALL)


def split_response(operation, response):
    splitters = {
        "completions": _split_completion,
        "responses": _split_responses_output,
        "messages": _split_message,
        "streamGenerateContent": _split_candidate,
        "converse-stream": _split_converse_output,
    }
    return list(splitters[operation](response))


def encode_stream(operation, events):
    """Return the (status, body, headers) of a response with `events`."""
    if operation == "converse-stream":
        body = b"".join(_encode_aws_event(*next(iter(event.items()))) for event in events)
        return 200, body, {"Content-Type": "application/vnd.amazon.eventstream"}
    return 200, b"".join(map(encode_sse_event, events)), {"Content-Type": "text/event-stream"}


def encode_sse_event(event):
    if event == "[DONE]":
        return b"data: [DONE]\n\n"
    name = f"event: {event['type']}\n" if "type" in event else ""
    return f"{name}data: {json.dumps(event)}\n\n".encode()


def _encode_aws_event(name, payload):
    kind = "exception" if name.endswith("Exception") else "event"
    fields = {":message-type": kind, f":{kind}-type": name, ":content-type": "application/json"}
    headers = b"".join(
        bytes([len(key)]) + key.encode() + struct.pack(">BH", 7, len(value)) + value.encode()
        for key, value in fields.items()
    )
    body = json.dumps(payload).encode()
    prelude = struct.pack(">II", 16 + len(headers) + len(body), len(headers))
    message = prelude + struct.pack(">I", zlib.crc32(prelude)) + headers + body
    return message + struct.pack(">I", zlib.crc32(message))


def build_chat_chunk(finish_reason=None, **delta):
    return {"choices": [{"index": 0, "delta": delta, "finish_reason": finish_reason}]}


def _split_completion(response):
    [choice] = response["choices"]
    message = choice["message"]
    yield build_chat_chunk(role="assistant", content="")
    for key in ("reasoning_content", "content"):
        yield from (build_chat_chunk(**{key: fragment}) for fragment in split_text(message.get(key) or ""))
    for index, call in enumerate(message.get("tool_calls") or ()):
        function = {"name": call["function"]["name"], "arguments": ""}
        yield build_chat_chunk(tool_calls=[call | {"index": index, "function": function}])
        for fragment in split_text(call["function"]["arguments"]):
            yield build_chat_chunk(tool_calls=[{"index": index, "function": {"arguments": fragment}}])
    yield build_chat_chunk(choice["finish_reason"])
    yield response | {"choices": []}
    yield "[DONE]"


def _split_responses_output(response):
    started = response | {"status": "in_progress", "output": [], "usage": None, "incomplete_details": None}
    events = [{"type": "response.created", "response": started}]
    for index, item in enumerate(response["output"]):
        position = {"output_index": index, "item_id": item["id"], "content_index": 0}
        empty = {"message": {"content": []}, "function_call": {"arguments": ""}}.get(item["type"], {})
        events.append({"type": "response.output_item.added", "output_index": index, "item": item | empty})
        if item["type"] != "reasoning":
            is_text = item["type"] == "message"
            kind = "response.output_text.delta" if is_text else "response.function_call_arguments.delta"
            text = item["content"][0]["text"] if is_text else item["arguments"]
            events += ({"type": kind, "delta": part, "logprobs": [], **position} for part in split_text(text))
        events.append({"type": "response.output_item.done", "output_index": index, "item": item})
    events.append({"type": f"response.{response['status']}", "response": response})
    return (event | {"sequence_number": index} for index, event in enumerate(events))


def _split_message(response):
    usage = response["usage"]
    first_usage = usage | {"output_tokens": 1} if isinstance(usage, dict) else usage
    message = response | {"content": [], "stop_reason": None, "usage": first_usage}
    yield {"type": "message_start", "message": message}
    for index, block in enumerate(response["content"]):
        if block["type"] == "tool_use":
            empty = {"input": {}}
            parts = split_text(json.dumps(block["input"]))
            deltas = [{"type": "input_json_delta", "partial_json": part} for part in parts]
        else:
            key = block["type"]
            empty = dict.fromkeys(block.keys() - {"type"}, "")
            deltas = [{"type": f"{key}_delta", key: part} for part in split_text(block[key])]
            if key == "thinking":
                deltas.append({"type": "signature_delta", "signature": block["signature"]})
        yield {"type": "content_block_start", "index": index, "content_block": block | empty}
        yield from ({"type": "content_block_delta", "index": index, "delta": delta} for delta in deltas)
        yield {"type": "content_block_stop", "index": index}
    last_usage = {"output_tokens": usage.get("output_tokens")} if isinstance(usage, dict) else usage
    yield {"type": "message_delta", "delta": {"stop_reason": response["stop_reason"]}, "usage": last_usage}
    yield {"type": "message_stop"}


def _split_candidate(response):
    [candidate] = response["candidates"]
    first, *others = candidate["content"]["parts"]
    *fragments, last = split_text(first.get("text", "")) or [""]
    for fragment in fragments:
        yield {"candidates": [{"content": {"role": "model", "parts": [{"text": fragment}]}}]}
    parts = [first | {"text": last} if "text" in first else first, *others]
    yield response | {"candidates": [candidate | {"content": {"role": "model", "parts": parts}}]}


def _split_converse_output(response):
    yield {"messageStart": {"role": "assistant"}}
    for index, block in enumerate(response["output"]["message"]["content"]):
        position = {"contentBlockIndex": index}
        if call := block.get("toolUse"):
            start = {"toolUse": {"toolUseId": call["toolUseId"], "name": call["name"]}}
            yield {"contentBlockStart": {"start": start, **position}}
            deltas = [{"toolUse": {"input": part}} for part in split_text(json.dumps(call["input"]))]
        elif reasoning := block.get("reasoningContent"):
            deltas = [{"reasoningContent": {key: text}} for key, text in reasoning["reasoningText"].items()]
        else:
            deltas = [{"text": part} for part in split_text(block["text"])]
        yield from ({"contentBlockDelta": {"delta": delta, **position}} for delta in deltas)
        yield {"contentBlockStop": position}
    yield {"messageStop": {"stopReason": response["stopReason"]}}
    yield {"metadata": {"usage": response["usage"], "metrics": {"latencyMs": 1}}}
