"""Pytest fixtures. A test that takes `engine` runs twice: on SQLite, and on the synthesized stack on moto."""

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import pytest

from handrail import clock
from handrail.engines.base import Engine
from handrail.engines.local import LocalEngine
from handrail.testing.models import ScriptedModel, use_model

if TYPE_CHECKING:
    from handrail.testing.aws import MotoEngine


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "aws: uses the aws_engine fixture (applied automatically)")
    config.addinivalue_line("markers", "local: does not use the aws_engine fixture (applied automatically)")


def pytest_itemcollected(item: pytest.Item) -> None:
    """Mark each test `aws` or `local`, unless it already has one of the two markers."""
    if item.get_closest_marker("aws") or item.get_closest_marker("local"):
        return
    item.add_marker("aws" if "aws_engine" in getattr(item, "fixturenames", ()) else "local")


@pytest.fixture
def local_engine(tmp_path: Path) -> Iterator[LocalEngine]:
    """A `LocalEngine` on a temporary file."""
    with LocalEngine(tmp_path / "runs.db") as engine:
        yield engine
    clock.reset()


@pytest.fixture
def model() -> Iterator[ScriptedModel]:
    """A `ScriptedModel` that overrides every named model."""
    with use_model(ScriptedModel()) as scripted:
        yield scripted


@pytest.fixture
def aws_engine() -> Iterator[MotoEngine]:
    """The synthesized stack on moto."""
    from handrail.testing.aws import MotoEngine

    with MotoEngine() as engine:
        yield engine
    clock.reset()


@pytest.fixture(params=["local", pytest.param("aws", marks=pytest.mark.aws)])
def engine(request: pytest.FixtureRequest) -> Engine:
    """Runs the test once with `local_engine` and once with `aws_engine`."""
    selected: Engine = request.getfixturevalue(f"{request.param}_engine")
    return selected
