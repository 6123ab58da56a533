"""Splits a project's dependencies into those of every function and those that only model calls need."""

import tomllib
from collections.abc import Iterable
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from handrail.cdk.needs import FunctionRequirements
from handrail.models.catalog import PROVIDERS

NOT_FOR_LAMBDA = ("cdk", "cli", "testing")  # Handrail's own packages and extras
TOOLS = ("rich", "huggingface-hub")
_SERVER = "uvicorn"  # Handrail does not need it on Lambda, but a bundle's other packages may
# Handrail always installs these, but imports them only to call a model. Here they count as an extra.
_MODEL_LIBRARY = "model-library"
_MODEL_LIBRARY_PACKAGES = ("pydantic-ai-slim", "pypdf")
_PROVIDER_EXTRAS = {provider.extra for provider in PROVIDERS.values() if provider.extra}
# The extras that only model calls need, with the top-level modules that each installs.
_MODEL_EXTRAS = {
    **{extra: {extra} for extra in _PROVIDER_EXTRAS},
    "embeddings": {"numpy", "onnxruntime", "tokenizers"},
    _MODEL_LIBRARY: {"pydantic_ai", "pypdf"},
}


class Dependencies:
    """The requirements of a stack's layers.

    Args:
        root: The project's directory, whose pyproject.toml is read.
        code: The directory of the bundled code.
        imports: The qualified names that the bundled code imports.
        additional: Requirements beside the project's own.
        functions: What each of the stack's functions needs.
    """

    def __init__(
        self,
        root: Path,
        code: Path,
        imports: set[str],
        additional: Iterable[str],
        functions: Iterable[FunctionRequirements],
    ) -> None:
        self._packages: list[str] = []
        self._declared_extras: set[str] = set()
        for requirement in map(Requirement, [*_read_project_requirements(root), *additional]):
            if canonicalize_name(requirement.name) == "handrail":
                self._declared_extras |= requirement.extras - {"all", *NOT_FOR_LAMBDA}
            else:
                self._packages.append(str(requirement))
        self._shared_extras = self._declared_extras - _MODEL_EXTRAS.keys()
        if any(code.rglob("*.xlsx")):
            self._shared_extras.add("excel")
        if any(b"McpServer" in source.read_bytes() for source in code.rglob("*.py")):
            self._shared_extras.add("mcp")
        # Any function may import any of the project's modules, so what they import is shared.
        modules = {name.partition(".")[0] for name in imports}
        available = self._declared_extras.union([_MODEL_LIBRARY], *map(self._select_extras, functions))
        self._shared_extras |= {extra for extra in available if _MODEL_EXTRAS.get(extra, set()) & modules}
        if any("pydantic_ai" in name.split(".") for name in imports):  # it imports the SDKs in turn
            self._shared_extras |= {_MODEL_LIBRARY} | self._declared_extras & _PROVIDER_EXTRAS

    def list_shared(self) -> list[str]:
        """Return the requirements of every function."""
        return sorted({*self._packages, *_list_handrail_requirements(self._shared_extras)})

    def list_additional(self, needs: FunctionRequirements) -> list[str]:
        """Return the requirements that the models of one function add."""
        return sorted(_list_handrail_requirements(self._select_extras(needs)) - set(self.list_shared()))

    def _select_extras(self, needs: FunctionRequirements) -> set[str]:
        extras = set()
        for model in needs.models:
            prefix = model.partition(":")[0]
            if provider := PROVIDERS.get(prefix):
                extras |= {_MODEL_LIBRARY, provider.extra}
            elif prefix == "local":
                extras.add("embeddings")
            else:  # a user's Model subclass, which may wrap a built-in provider
                extras |= {_MODEL_LIBRARY} | self._declared_extras & _PROVIDER_EXTRAS
        return extras - {""}


def _read_project_requirements(root: Path) -> list[str]:
    file = root / "pyproject.toml"
    project = tomllib.loads(file.read_text()).get("project", {}) if file.is_file() else {}
    return list(project.get("dependencies", [])) if project.get("name") != "handrail" else []


def _list_handrail_requirements(extras: set[str]) -> set[str]:
    """Return Handrail's own requirements on Lambda, with `extras`."""
    selected = set()
    for requirement in map(Requirement, metadata.requires("handrail") or []):
        marker, requirement.marker = requirement.marker, None
        if marker:
            is_selected = any(marker.evaluate({"extra": extra}) for extra in extras)
        else:
            is_selected = requirement.name not in _MODEL_LIBRARY_PACKAGES or _MODEL_LIBRARY in extras
        if is_selected and requirement.name not in (*TOOLS, _SERVER):
            selected.add(str(requirement))
    return selected
