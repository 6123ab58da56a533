"""The keys, grants and settings that each function gets for its models."""

from typing import Annotated

import pytest
from aws_cdk import CfnParameter

from handrail import Agent, Chain, Secret, Workflow
from handrail.cdk.needs import compute_function_requirements
from handrail.cdk.providers import ProviderSettings
from handrail.errors import DefinitionError
from handrail.models.catalog import PROVIDERS
from handrail.models.openai import OpenAIModel
from handrail.testing.aws_permissions import Access, is_permitted
from tests.support.templates import Synthesized

PREFIXES = ("anthropic", "azure", "azure-responses", "google", "openai", "openai-responses")
KEY_SECRETS = {f"{name}_key_secret": f"keys/{name}" for name in ("anthropic", "azure", "google", "openai")}
SECRET_ARN = "arn:aws:secretsmanager:us-east-1:123456789012:secret:keys/openai-AbCdEf"
BUNDLED = {"code": None}  # synthesis checks the models before it builds anything


@pytest.fixture(autouse=True)
def clear_server_urls(monkeypatch):
    for provider in PROVIDERS.values():
        monkeypatch.delenv(provider.base_url_variable, raising=False)


def get_variables(template):
    """Return each function's environment, by the name of its profile."""
    environments = (each["Environment"]["Variables"] for each in template.list_properties("Lambda::Function"))
    return {each["HANDRAIL_FUNCTION"].partition("-")[0]: each for each in environments}


def get_resources(template, expected_action):
    return {(name, target) for name, action, target in template.iter_grants() if action == expected_action}


def test_key_secret_reaches_only_the_function_that_calls_its_provider(monkeypatch):
    def count_stock(token: Annotated[str, Secret("stock")]) -> int:
        """Count the stock."""
        return 1

    def build_agent(prefix):  # a tool with a secret gives the agent a function of its own
        return Agent(prefix.replace("-", "_"), prompt="Count.", tools=[count_stock], model=f"{prefix}:large")

    monkeypatch.setenv("AZURE_OPENAI_ENDPOINT", "https://shop.example")
    workflow = Workflow("counts", Chain(*map(build_agent, PREFIXES)))

    template = Synthesized(lambda stack: KEY_SECRETS, [workflow])

    variables, grants = get_variables(template), get_resources(template, "secretsmanager:GetSecretValue")
    assert sum(":keys/" in target for _, target in grants) == len(PREFIXES)
    for prefix in PREFIXES:
        function, secret = prefix.replace("-", "_"), f"keys/{prefix.removesuffix('-responses')}"
        assert [target for name, target in grants if name == function and f":{secret}-??????" in target]
        secrets = {name: value for name, value in variables[function].items() if name.endswith("_SECRET")}
        assert secrets == {PROVIDERS[prefix].secret_variable: secret}
    assert not [name for name in variables["control"] if name.endswith("_SECRET")]
    assert variables["azure"]["AZURE_OPENAI_ENDPOINT"] == "https://shop.example"
    assert not get_resources(template, "bedrock:InvokeModel")


@pytest.mark.parametrize("name", ["anthropic", "azure", "google", "openai"])
def test_api_key_in_the_environment_is_rejected(name):
    with pytest.raises(DefinitionError, match=f"use {name}_key_secret="):
        Synthesized(lambda stack: {"environment": {PROVIDERS[name].key_variable: "sk-1"}})


@pytest.mark.parametrize("prefix", PREFIXES)
def test_model_without_a_key_secret_is_rejected(prefix):
    with pytest.raises(DefinitionError, match=f"pass {prefix.removesuffix('-responses')}_key_secret="):
        Synthesized(lambda stack: {"environment": {"HANDRAIL_MODEL": f"{prefix}:large"}}, **BUNDLED)


def test_azure_model_without_an_endpoint_is_rejected():
    with pytest.raises(DefinitionError, match="AZURE_OPENAI_ENDPOINT"):
        Synthesized(lambda stack: {"environment": {"HANDRAIL_MODEL": "azure:large"}} | KEY_SECRETS, **BUNDLED)


@pytest.mark.parametrize("host", ["localhost", "127.0.0.1", "[::1]", "0.0.0.0"])
def test_loopback_server_url_in_the_shell_is_rejected(monkeypatch, host):
    monkeypatch.setenv("OPENAI_BASE_URL", f"http://{host}:8080/v1")

    with pytest.raises(DefinitionError, match="OPENAI_BASE_URL in this shell"):
        Synthesized(
            lambda stack: {"environment": {"HANDRAIL_MODEL": "openai:large"}} | KEY_SECRETS, **BUNDLED
        )


def test_server_url_of_an_unused_provider_is_not_inherited(monkeypatch):
    monkeypatch.setenv("OPENAI_BASE_URL", "http://localhost:8080/v1")
    monkeypatch.setenv("ANTHROPIC_BASE_URL", "https://proxy.example")

    assert not [name for name in get_variables(Synthesized())["agents"] if name.endswith("_URL")]


def test_bedrock_grant_covers_the_profile_its_model_and_the_default_project():
    template = Synthesized(
        lambda stack: {"environment": {"HANDRAIL_MODEL": "bedrock:in.amazon.nova-lite-v1:0"}}
    )

    grants = get_resources(template, "bedrock:InvokeModel")

    assert len(grants) == 3
    for suffix in (
        ":inference-profile/in.amazon.nova-lite-v1:0",
        ":bedrock:*::foundation-model/amazon.nova-lite-v1:0",
        ":project/default",
    ):
        assert [name for name, target in grants if f'{suffix}"' in target] == ["agents"]


def test_guardrail_is_granted_to_the_function_that_applies_it():
    settings = {"bedrock_guardrail_config": {"guardrailIdentifier": "abc123", "guardrailVersion": "1"}}
    workflow = Workflow("guarded", Agent("guarded", prompt="Answer.", model_settings=settings))

    [(name, target)] = get_resources(Synthesized(workflows=[workflow]), "bedrock:ApplyGuardrail")

    assert name == "agents"
    assert ':guardrail/abc123"' in target


def test_model_object_needs_no_key_secret():
    model = OpenAIModel("large", base_url="https://models.example/v1", api_key="none")
    workflow = Workflow("own", Agent("own", prompt="Answer.", model=model, fallbacks=["google:large"]))
    functions = compute_function_requirements([workflow.plan], None)

    [problem] = ProviderSettings(functions.values(), {}, {}).find_unusable_models()

    assert "google_key_secret=" in problem


@pytest.mark.parametrize("secret", [SECRET_ARN, "keys/openai"])
def test_key_secret_given_as_a_token_is_granted(aws_engine, secret):
    def pass_secret(stack):
        parameter = CfnParameter(stack, "Secret")
        aws_engine.deployment._created["Secret"] = {}, {"Ref": secret}
        return {"openai_key_secret": parameter.value_as_string}

    workflow = Workflow("count", Agent("counter", prompt="Count.", model="openai:large"))
    aws_engine.deploy(workflow, options=pass_secret)

    role = aws_engine.deployment.functions[aws_engine.get_function_arn("agents")].role
    statements = [each for policy in aws_engine.deployment.policies[role].values() for each in policy]
    assert is_permitted(statements, Access("secretsmanager:GetSecretValue", SECRET_ARN, {}))
    assert not is_permitted(statements, Access("secretsmanager:GetSecretValue", f"{SECRET_ARN}2", {}))
