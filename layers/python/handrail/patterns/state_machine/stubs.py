"""Generates typed stubs for the guards and actions that a state machine names but that are not defined."""

from collections.abc import Iterable, Mapping
from typing import Any

from handrail.errors import DefinitionError, Problem


class UnwrittenCodeError(DefinitionError):
    """A DefinitionError caused in part by missing functions. `stubs` holds source code for them."""

    def __init__(
        self, problems: Iterable[Problem], data: Any, guards: Mapping[str, str], actions: Mapping[str, str]
    ) -> None:
        super().__init__(problems)
        self.guards, self.actions = list(guards), list(actions)
        is_class = isinstance(data, type) and data not in (dict, Any)
        type_name = data.__name__ if is_class else "dict[str, Any]"
        imports = ["from handrail import Context"]
        if not is_class:
            imports.insert(0, "from typing import Any\n")
        elif (
            data.__module__.partition(".")[0] not in ("__main__", "statemachines")
            and data.__module__[0] != "_"
        ):
            imports.insert(0, f"from {data.__module__} import {type_name}")
        functions = [
            f"def {name}(data: {type_name}, ctx: Context) -> {returns}:\n"
            f'    """{summary} First used at {location}."""\n    raise NotImplementedError'
            for locations, returns, summary in (
                (guards, "bool", "Whether ctx.event may go ahead."),
                (actions, type_name, "Act on ctx.event, and return the new data."),
            )
            for name, location in locations.items()
        ]
        self.stubs = "\n\n\n".join(["\n".join(imports), *functions]) + "\n"
