"""Which packages every function gets, and which only those that call a model."""

import pytest
from packaging.requirements import Requirement

from handrail.cdk.dependencies import Dependencies
from handrail.cdk.needs import FunctionRequirements

MODEL_LIBRARY = {"pydantic-ai-slim", "pypdf"}
SDKS = {"anthropic", "google-genai", "openai"}


def split_packages(directory, model, imports=()):
    """Return the names of the shared packages, and of those that `model` adds."""
    needs = FunctionRequirements(models={model})
    dependencies = Dependencies(directory, directory, set(imports), ["handrail[anthropic,openai]"], [needs])
    assert not dependencies.list_additional(FunctionRequirements())
    requirement_lists = dependencies.list_shared(), dependencies.list_additional(needs)
    return [{Requirement(each).name for each in requirements} for requirements in requirement_lists]


@pytest.mark.parametrize(
    ("model", "expected"),
    [
        ("bedrock:large", MODEL_LIBRARY),
        ("google:large", MODEL_LIBRARY | {"google-genai"}),
        ("azure-responses:large", MODEL_LIBRARY | {"openai"}),
        ("local:small", {"numpy", "onnxruntime", "tokenizers"}),
        ("subclass", MODEL_LIBRARY | {"anthropic", "openai"}),
    ],
)
def test_model_adds_only_its_own_packages(tmp_path, model, expected):
    shared, additional = split_packages(tmp_path, model)

    assert additional == expected
    assert not shared & (MODEL_LIBRARY | SDKS | {"numpy"})


@pytest.mark.parametrize(
    ("imported", "expected"),
    [
        ("openai.OpenAI", {"openai"}),
        ("google.cloud", set()),
        ("pydantic_ai.Agent", MODEL_LIBRARY | {"anthropic", "openai"}),
    ],
)
def test_package_that_the_project_imports_is_shared(tmp_path, imported, expected):
    shared, _ = split_packages(tmp_path, "bedrock:large", [imported])

    assert shared & (MODEL_LIBRARY | SDKS) == expected
