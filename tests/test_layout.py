"""Checks what the import-linter contract in pyproject.toml cannot express."""

import importlib
import inspect
import re
from graphlib import TopologicalSorter
from pathlib import Path

import grimp
import pytest

import handrail

PROJECT = Path(__file__).parents[1]
DOCUMENTED_IMPORT = re.compile(r"^from (handrail[\w.]*) import ([\w, ]+)$", re.MULTILINE)
DOCUMENTED_MODULES = ("errors", "models.base", "models.openai", "models.remedies", "testing.models")


def test_modules_have_no_import_cycle():
    graph = grimp.build_graph("handrail", exclude_type_checking_imports=True, cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    assert len(list(TopologicalSorter(imports).static_order())) == len(imports)  # raises CycleError


def iter_documented_objects():
    """Yield the exports of `handrail`, what the manual imports, and the contents of documented modules."""
    yield from (getattr(handrail, name) for name in handrail.__all__)
    modules = [importlib.import_module(f"handrail.{name}") for name in DOCUMENTED_MODULES]
    for page in (PROJECT / "README.md", *(PROJECT / "docs").rglob("*.md")):
        for module_name, names in DOCUMENTED_IMPORT.findall(page.read_text(encoding="utf-8")):
            for name in names.split(", "):
                value = getattr(__import__(module_name, fromlist=[name]), name)
                modules += [value] if inspect.ismodule(value) else []
                yield value
    for module in modules:
        for name, value in vars(module).items():
            if not name.startswith("_") and getattr(value, "__module__", None) == module.__name__:
                yield value


def is_library_callable(value):
    return (inspect.isclass(value) or inspect.isfunction(value)) and value.__module__.startswith("handrail.")


@pytest.fixture(scope="module")
def public_callables():
    """Each public class, function and method by name, with its docstring. A method may inherit one."""
    callables = {}
    for value in filter(is_library_callable, iter_documented_objects()):
        # A dataclass or named tuple without a docstring gets its signature as one.
        is_generated = (value.__doc__ or "").startswith(f"{value.__name__}(")
        callables[f"{value.__module__}.{value.__qualname__}"] = value, not is_generated and value.__doc__
        for name in dir(value) if inspect.isclass(value) else ():
            method = inspect.getattr_static(value, name)
            method = getattr(method, "__func__", method)
            if not name.startswith("_") and is_library_callable(method):
                callables[f"{method.__module__}.{method.__qualname__}"] = method, inspect.getdoc(method)
    assert "handrail.definition.flow.Flow.then" in callables
    return callables


def test_public_api_has_docstrings(public_callables):
    assert [name for name, (_, docstring) in public_callables.items() if not docstring] == []


def test_public_api_has_signatures(public_callables):
    errors = {}
    for name, (value, _) in public_callables.items():
        try:
            inspect.signature(value)
        except (NameError, TypeError, ValueError) as error:
            errors[name] = error
    assert errors == {}
