"""The checks that run inside a worker function, with its role, network, layers and secrets."""

from collections.abc import Iterator
from typing import Any

from pydantic import BaseModel

from handrail.definition.resources import Secret
from handrail.models.base import Message, Model, Request
from handrail.models.embedders import Embedder
from handrail.models.prices import find_pricing
from handrail.models.registry import find_model, resolve_model_name
from handrail.runtime.model_profile import ModelProfile
from handrail.runtime.plan import Profile
from handrail.schedulers.aws.compiler.machine import get_function_key, get_machine
from handrail.schedulers.aws.settings import load_bundled_workflow, read_workflow_modules

MAX_OUTPUT_TOKENS = 32
_MAX_INPUT_TOKENS = 100  # of the prompt, with a chat template
_PROMPT = "Reply with the word OK."
_CALL_TIMEOUT_SECONDS = 30


class Requirements(BaseModel):
    """What the steps of one function use."""

    models: dict[str, float | None]  # the maximum cost of a probe in dollars; None if the price is unknown
    secrets: list[str]


def handle_probe(function: str, request: dict[str, str]) -> dict[str, Any]:
    """Read the `secret` or call the `model` that `request` names, or else return the `Requirements`."""
    try:
        profiles = list(_iter_profiles(function))
        clients = _collect_clients(profiles)
        grants = (grant.partition(":") for profile in profiles for grant in profile.grants)
        secrets = {name: Secret(name) for kind, _, name in grants if kind == "secret"}
        if "secret" in request:
            secrets[request["secret"]].provide(str)
        elif "model" in request:
            _call_model(clients[request["model"]])
        else:
            costs = {name: _estimate_max_cost(name, client) for name, client in clients.items()}
            return Requirements(models=costs, secrets=sorted(secrets)).model_dump()
    except Exception as error:  # raising would set off the stack's alarm on Lambda errors
        return {"error": f"{type(error).__name__}: {error}"}
    return {}


def _iter_profiles(function: str) -> Iterator[Profile]:
    for name in read_workflow_modules():
        for profile in get_machine(load_bundled_workflow(name).plan).list_profiles():
            if get_function_key(profile) == function:
                yield profile


def _collect_clients(profiles: list[Profile]) -> dict[str, str | Model | Embedder]:
    clients: dict[str, str | Model | Embedder] = {}
    for profile in profiles:
        clients |= {resolve_model_name(name) or "HANDRAIL_MODEL": name for name in profile.models}
    for profile in profiles:
        if isinstance(profile, ModelProfile):
            clients |= {model.name: model for model in profile.model_objects}
            clients |= {name: embedder for embedder in profile.embedders for name in embedder.models}
    return clients


def _call_model(client: str | Model | Embedder) -> None:
    if isinstance(client, Embedder):
        client.embed([_PROMPT])
    else:
        request = Request(
            [Message.user(_PROMPT)], max_tokens=MAX_OUTPUT_TOKENS, timeout=_CALL_TIMEOUT_SECONDS
        )
        find_model(client).complete(request)


def _estimate_max_cost(name: str, client: str | Model | Embedder) -> float | None:
    is_embedder = isinstance(client, Embedder)
    if isinstance(client, Embedder) and not client.paid:
        return 0
    price = find_pricing(name, {})
    return price(_MAX_INPUT_TOKENS, 0 if is_embedder else MAX_OUTPUT_TOKENS) if price else None
