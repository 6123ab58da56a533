"""The interface between a part of a workflow and the plan builder."""

from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any

from handrail.definition.scope import OpenEdges, Scope
from handrail.source_locations import find_defining_frame, format_source_location


class Lowerable(ABC):
    """A definition that adds nodes to a plan. `Flow` adds the methods that compose such definitions."""

    def __init__(self) -> None:
        frame = find_defining_frame()
        self.file = Path(frame.f_code.co_filename)
        self.source = format_source_location(frame.f_code.co_filename, frame.f_lineno)

    @property
    @abstractmethod
    def input_type(self) -> Any:
        """The input annotation, or None if any input is passed through unchanged."""

    @abstractmethod
    def lower(self, scope: Scope, entry: OpenEdges) -> OpenEdges:
        """Add this definition's nodes to the plan, and report its problems to `scope`.

        Args:
            scope: The position in the plan under construction.
            entry: The edges that lead to the first node.

        Returns:
            The edges that lead to whatever follows.
        """
