"""Parses a state machine's YAML file, and finds the errors that do not depend on its Python code."""

import re
from collections import defaultdict
from collections.abc import Iterator
from hashlib import sha256
from pathlib import Path
from typing import Annotated, Any

from pydantic import AliasChoices, BaseModel, BeforeValidator, ConfigDict, Field, ValidationError
from pydantic_core import to_json

from handrail.clock import MAX_WAIT_SECONDS
from handrail.errors import DefinitionError, InvalidInputError, Problem
from handrail.formats import structured
from handrail.suggestions import suggest_name

_SECONDS_BY_UNIT = {"s": 1, "m": 60, "h": 3600, "d": 86_400, "w": 604_800}
_DURATION_PATTERN = re.compile(r"(\d+(?:\.\d+)?) *((?:sec(?:ond)?|min(?:ute)?|hour|day|week)s?|[smhdw]) *")


def _parse_duration(value: Any) -> Any:
    if not isinstance(value, str) or value.isdecimal():
        return value
    text = value.strip().lower()
    if not text or _DURATION_PATTERN.sub("", text):
        raise ValueError(f'"{value}" is not a duration. Write it as in 90s, 15m, 1h30m, 2d or 1w')
    return sum(float(amount) * _SECONDS_BY_UNIT[unit[0]] for amount, unit in _DURATION_PATTERN.findall(text))


def _parse_list(value: Any) -> Any:
    if isinstance(value, str):
        return [name for name in value.split(",") if name.strip()]
    return [] if value is None else value if isinstance(value, list) else [value]


def _validate_name(value: Any) -> Any:
    if isinstance(value, str) and not re.fullmatch(r"\w[\w .-]{0,59}", value.strip()):
        raise ValueError(f'"{value:.70}" cannot be a name. Use up to 60 letters, digits, spaces and _ . -')
    return value


Name = Annotated[str, BeforeValidator(_validate_name)]
Names = Annotated[list[Name], BeforeValidator(_parse_list)]


class _Part(BaseModel):
    model_config = ConfigDict(extra="forbid", str_strip_whitespace=True, coerce_numbers_to_str=True)

    description: str | None = None


class Timer(_Part):
    after: Annotated[float, BeforeValidator(_parse_duration), Field(gt=0, lt=MAX_WAIT_SECONDS)]
    event: Name


class StateEntry(_Part):
    name: Name
    initial: bool = False
    final: bool = False  # optional: a state without outgoing transitions is always final
    timeout: Timer | None = None
    on_enter: Names = Field([], validation_alias=AliasChoices("on_enter", "on_entry", "entry"))
    on_exit: Names = Field([], validation_alias=AliasChoices("on_exit", "exit"))
    flow: Name | None = None


class TransitionEntry(_Part):
    source: Annotated[Names, Field(min_length=1)]
    target: Name
    event: Name
    guard: str = Field("", min_length=1, max_length=2000)  # blank is an error, not "allow all"
    action: Names = Field([], validation_alias=AliasChoices("action", "actions"))


class _Document(_Part):
    name: Name | None = None
    states: list[Annotated[StateEntry, BeforeValidator(lambda s: {"name": s} if isinstance(s, str) else s)]]
    transitions: list[TransitionEntry]


_KEYS = [key for part in (Timer, StateEntry, TransitionEntry, _Document) for key in part.model_fields]


class Lifecycle:
    """A parsed file. The constructor raises DefinitionError for schema errors; see also `find_problems`."""

    def __init__(self, path: Path) -> None:
        try:
            parsed = structured.read(path)
            document = _Document.model_validate(parsed.data)
        except InvalidInputError as error:
            source, _, message = str(error).partition(": ")
            raise DefinitionError([Problem(source, message or "it needs states and transitions")]) from None
        except ValidationError as error:
            problems = (
                Problem(parsed.format_location(*e["loc"]), _format_validation_error(e))
                for e in error.errors()
            )
            raise DefinitionError(problems) from None
        self.format_location = parsed.format_location
        self.name = document.name or path.stem
        self.states, self.transitions = document.states, document.transitions
        self.hash = sha256(to_json(document)).hexdigest()[:16]
        self.timer_events = {state.timeout.event for state in self.states if state.timeout}
        self.outgoing: dict[str, list[int]] = defaultdict(list)  # transition indexes by source state
        for index, transition in enumerate(self.transitions):
            for source in dict.fromkeys(transition.source):
                self.outgoing[source].append(index)

    def find_problems(self) -> Iterator[Problem]:
        yield from self._find_state_problems()
        yield from self._find_transition_problems()

    def _find_state_problems(self) -> Iterator[Problem]:
        initial = [state.name for state in self.states if state.initial]
        if not initial:
            yield Problem(
                self.format_location("states"), "there is no initial state. Give one `initial: true`."
            )
        reachable, seen = self._find_reachable(initial), set()
        for index, state in enumerate(self.states):
            events = {self.transitions[i].event for i in self.outgoing[state.name]}
            messages = {
                "name": state.name in seen and "is defined twice.",
                "initial": state.initial and state.name != initial[0]
                and f'is initial, and so is "{initial[0]}". Keep one initial state.',
                "": initial and state.name not in reachable and "is unreachable: no transition leads to it.",
                "final": state.final and events and "is final, but a transition leaves it.",
                "timeout": state.timeout and state.timeout.event not in events
                and f'has a timer, but no transition leaves it on "{state.timeout.event}".',
                "on_exit": state.on_exit and not events and "is final, so its exit actions can never run.",
            }  # fmt: skip
            seen.add(state.name)
            for key, message in messages.items():
                if message:
                    yield Problem(
                        self.format_location("states", index, key), f'state "{state.name}" {message}'
                    )

    def _find_transition_problems(self) -> Iterator[Problem]:
        states = {state.name: state for state in self.states}
        indexes_by_guard: dict[tuple[str, str], dict[str | None, int]] = defaultdict(dict)
        for index, transition in enumerate(self.transitions):
            for key, name in (
                *(("source", source) for source in transition.source),
                ("target", transition.target),
            ):
                if name not in states:
                    message = f'unknown state "{name}".{suggest_name(name, states)}'
                    yield Problem(self.format_location("transitions", index, key), message)
            guard = "".join(transition.guard.split()) or None
            for source in dict.fromkeys(transition.source):
                earlier = indexes_by_guard[source, transition.event]
                conflict_index = (
                    earlier.get(guard, earlier.get(None)) if guard else next(iter(earlier.values()), None)
                )
                if conflict_index is not None:
                    yield Problem(
                        self.format_location("transitions", index),
                        f'"{transition.event}" from "{source}" is ambiguous: the transition at '
                        f"{self.format_location('transitions', conflict_index)} can apply too. "
                        "Give them guards that differ.",
                    )
                earlier.setdefault(guard, index)
                timer = states[source].timeout if source in states else None
                if (
                    transition.event in self.timer_events
                    and source in states
                    and not (timer and timer.event == transition.event)
                ):
                    event = transition.event
                    message = f'only a timer can fire "{event}", and "{source}" has no timer for it.'
                    yield Problem(self.format_location("transitions", index, "event"), message)

    def _find_reachable(self, initial: list[str]) -> set[str]:
        reachable, frontier = set(initial), list(initial)
        while frontier:
            targets = {self.transitions[index].target for index in self.outgoing[frontier.pop()]}
            frontier += targets - reachable
            reachable |= targets
        return reachable


def _format_validation_error(error: Any) -> str:
    key = next((part for part in reversed(error["loc"]) if isinstance(part, str)), None)
    if error["type"] == "extra_forbidden":
        return f'unknown key "{key}".{suggest_name(str(key), _KEYS)}'
    if error["type"] == "missing":
        return f'"{key}" is missing here.'
    if error["type"] == "model_type":
        return f'"{key}" needs keys and values here.' if key else "the file needs `states` and `transitions`."
    return f"{key}: {error['msg'].removeprefix('Value error, ')}."
