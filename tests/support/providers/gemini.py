"""Google's generateContent, with the rules of Gemini 3."""

from base64 import b64encode, urlsafe_b64decode

from tests.support.providers.simulation import REASONING_TOKENS, check_tool, count_tokens, require

# Google documents these for calls that the model did not generate.
_PLACEHOLDER_SIGNATURES = (b"skip_thought_signature_validator", b"context_engineering_is_the_way_to_go")
_SIGNATURE = b"\xff\xfe\x00 not UTF-8"


def respond_to_gemini(server, body):
    tools = [tool for group in body.get("tools", ()) for tool in group["functionDeclarations"]]
    for tool in tools:
        check_tool(tool["name"], tool.get("parametersJsonSchema") or tool["parameters_json_schema"])
    pending_names = []
    for content in body["contents"]:
        parts = content["parts"]
        names = [part["functionResponse"]["name"] for part in parts if "functionResponse" in part]
        require(names == pending_names, "each function call needs a response in the next turn")
        calls = [part for part in parts if "functionCall" in part]
        pending_names = [call["functionCall"]["name"] for call in calls]
        if calls:
            signature = urlsafe_b64decode(calls[0].get("thoughtSignature", ""))
            require(
                signature in (_SIGNATURE, *_PLACEHOLDER_SIGNATURES), "missing or corrupt thought_signature"
            )
            server.reasoning_count += signature == _SIGNATURE
    is_forbidden = body.get("toolConfig", {}).get("functionCallingConfig", {}).get("mode") == "NONE"
    names = [] if is_forbidden else [tool["name"] for tool in tools]
    turn = server.generate(names, body["generationConfig"]["maxOutputTokens"], is_reasoning=True)
    parts = [{"functionCall": {"name": name, "args": arguments}} for _, name, arguments in turn.calls]
    parts = parts or [{"text": turn.text}]
    parts[0]["thoughtSignature"] = b64encode(_SIGNATURE).decode()
    finish_reason, thought_tokens = (
        "MAX_TOKENS" if turn.is_truncated else "STOP",
        min(turn.output_tokens, REASONING_TOKENS),
    )
    return {
        "candidates": [{"content": {"role": "model", "parts": parts}, "finishReason": finish_reason}],
        "usageMetadata": {
            "promptTokenCount": count_tokens(body),
            "thoughtsTokenCount": thought_tokens,
            "candidatesTokenCount": turn.output_tokens - thought_tokens,
        },
    }
