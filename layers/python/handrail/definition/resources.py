"""Injected dependencies of users' functions, which are never journalled: clients, connections, secrets."""

import inspect
import os
import re
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any, overload

from pydantic import SecretStr, ValidationError

from handrail.definition.signature import UNSET, Provider, Signature
from handrail.errors import HandrailError
from handrail.runtime.timeouts import await_result
from handrail.serialization import masking
from handrail.serialization.annotations import format_type_name
from handrail.serialization.contracts import get_contract
from handrail.serialization.type_compatibility import unwrap_annotation

_STARTUP_TIMEOUT_SECONDS = 900.0  # the step's own timeout comes first
_overrides: dict[object, list[Any]] = {}


class SecretError(HandrailError):
    """A secret is missing, or is invalid for its annotation."""


class _Overridable(Provider):
    key: object

    @contextmanager
    def override[T](self, replacement: T) -> Iterator[T]:
        """Inject a replacement for the duration of a `with` block, for tests.

        Resources that depend on this provider are rebuilt with the replacement.

        Args:
            replacement: The value to inject.

        Yields:
            `replacement`.
        """
        previous = _overrides.get(self.key)
        _overrides[self.key] = [replacement]
        try:
            yield replacement
        finally:
            if previous is None:
                del _overrides[self.key]
            else:
                _overrides[self.key] = previous

    @property
    def active_overrides(self) -> list[list[Any]]:
        """The overrides of this provider and of its dependencies."""
        return [_overrides[self.key]] if self.key in _overrides else []


class Secret(_Overridable):
    """A secret to inject, as in `key: Annotated[str, Secret("payments/key")]`.

    If the annotated type is a model, the secret is parsed as JSON.

    Args:
        name: On AWS, the name in Secrets Manager. Locally, "payments/key" reads the variable PAYMENTS_KEY.
    """

    def __init__(self, name: str) -> None:
        self.name = self.key = name
        self.variable = re.sub(r"\W", "_", name).upper()

    def __repr__(self) -> str:
        return f"Secret({self.name!r})"

    @property
    def grants(self) -> tuple[str, ...]:
        return (f"secret:{self.name}",)

    def find_problems(self, annotation: Any) -> list[str]:
        if re.fullmatch(r"[\w/+=.@-]{1,512}", self.name, re.ASCII):
            return []
        return [f"asks for {self!r}, but a secret's name has only letters, digits and / _ + = . @ -."]

    def provide(self, annotation: Any, on_loop: bool = False) -> Any:
        text = self.active_overrides[0][0] if self.active_overrides else self._read()
        masking.register_secret(self.name, text)
        if annotation is UNSET or annotation in (str, Any, SecretStr):
            return SecretStr(text) if annotation is SecretStr else text
        try:
            return get_contract(annotation).adapter.validate_json(text)
        except ValidationError:
            raise SecretError(
                f'secret "{self.name}" is not JSON for a {format_type_name(annotation)}'
            ) from None

    def _read(self) -> str:
        if "HANDRAIL_INDEX_TABLE" not in os.environ:
            if text := os.environ.get(self.name) or os.environ.get(self.variable):
                return text
            raise SecretError(f'secret "{self.name}" is not set: put it in the variable {self.variable}')
        from aws_lambda_powertools.utilities import parameters

        try:
            value = parameters.get_secret(self.name, max_age=300)
        except parameters.GetParameterError as error:
            raise SecretError(f'secret "{self.name}" cannot be read from Secrets Manager: {error}') from None
        return value.decode() if isinstance(value, bytes) else value


class Resource[T](_Overridable):
    """A shared object to inject, as in `db: Annotated[Database, the_resource]`. A call also returns it."""

    def __init__(self, factory: Callable[..., T], grants: Sequence[str], per_thread: bool | None) -> None:
        self.factory, self.key, self.name = factory, self, factory.__name__
        self._own_grants, self._per_thread = format_grant_names(grants), per_thread
        self._lock, self._thread = threading.Lock(), threading.local()
        self._shared: dict[object, Any] = {}

    def __call__(self) -> T:
        return self.provide(Any)  # type: ignore[no-any-return]

    def __repr__(self) -> str:
        return f"<resource {self.name}>"

    @cached_property
    def signature(self) -> Signature:
        """The parameters of the factory."""
        return Signature(self.factory)

    @cached_property
    def per_thread(self) -> bool:
        """Whether each thread gets an instance of its own."""
        if self._per_thread is None:  # a sqlite3 connection works only on the thread that created it
            return getattr(self.signature.returns, "__module__", None) == "sqlite3"
        return self._per_thread

    @property
    def grants(self) -> tuple[str, ...]:
        return (*self._own_grants, *self.signature.grants)

    @property
    def active_overrides(self) -> list[list[Any]]:
        dependencies = (p for p, _ in self.signature.provided.values() if isinstance(p, _Overridable))
        return super().active_overrides or [
            value for dependency in dependencies for value in dependency.active_overrides
        ]

    def find_problems(self, annotation: Any) -> list[str]:
        signature = self.signature
        unfilled = [
            name for name, parameter in signature.parameters.items() if parameter.default is parameter.empty
        ]
        problems = signature.problems + [
            f'takes "{name}". A resource outlives any run, so it can take only secrets and resources.'
            for name in (*unfilled, *signature.supplied)
        ]
        if inspect.isgeneratorfunction(self.factory) or inspect.isasyncgenfunction(self.factory):
            problems.append("yields. Return the object instead: it lives as long as the process.")
        actual, expected = unwrap_annotation(signature.returns), unwrap_annotation(annotation)
        comparable = all(
            type(value_type) is type for value_type in (actual, expected)
        )  # not Any, a protocol or a generic
        if comparable and not issubclass(actual, expected):
            problems.append(f"returns {format_type_name(actual)}, not {format_type_name(expected)}.")
        return [f'asks for resource "{self.name}", which {problem}' for problem in problems]

    def provide(self, annotation: Any, on_loop: bool = False) -> Any:
        if self in _overrides:
            return _overrides[self][0]
        on_loop = on_loop and self.per_thread
        instances = vars(self._thread) if self.per_thread else self._shared
        active_overrides = self.active_overrides if _overrides else []
        key: Any = (os.getpid(), *map(id, active_overrides))
        if key not in instances:
            with self._lock:
                if key not in instances:
                    instances[key] = (
                        self._build(on_loop),
                        active_overrides,
                    )  # kept, so that their ids stay unique
        return instances[key][0]

    def _build(self, on_loop: bool) -> Any:
        arguments = self.signature.build_resources(on_loop)

        async def build_on_loop() -> Any:
            instance = self.factory(**arguments)
            return await instance if inspect.isawaitable(instance) else instance

        if on_loop or self.signature.is_async:
            return await_result(build_on_loop(), _STARTUP_TIMEOUT_SECONDS)
        return self.factory(**arguments)


def format_grant_names(names: str | Sequence[str]) -> tuple[str, ...]:
    return tuple(f"grant:{name}" for name in ([names] if isinstance(names, str) else names))


@overload
def resource[T](factory: Callable[..., T], /) -> Resource[T]: ...
@overload
def resource[T](
    *, grants: Sequence[str] = (), per_thread: bool | None = None
) -> Callable[[Callable[..., T]], Resource[T]]: ...
def resource(
    factory: Callable[..., Any] | None = None,
    /,
    *,
    grants: Sequence[str] = (),
    per_thread: bool | None = None,
) -> Any:
    """Make a function the factory of a resource. It runs on first use, once per process.

    Args:
        factory: A sync or async function whose parameters are secrets and resources. Omit it to get a
            decorator.
        grants: The grants that every step which uses the resource receives.
        per_thread: Whether to build one instance per thread. By default, only for a `sqlite3.Connection`.

    Returns:
        The resource, or a decorator that creates it.
    """
    if factory is None:
        return lambda factory: Resource(factory, grants, per_thread)
    return Resource(factory, grants, per_thread)
