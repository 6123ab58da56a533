"""The tools of an MCP server, through the official SDK."""

import os
import re
import shlex
import sys
import threading
from collections.abc import Awaitable, Callable, Collection, Mapping, Sequence
from contextlib import AsyncExitStack
from functools import partial
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from handrail.clock import Duration, to_seconds
from handrail.definition.scope import Scope
from handrail.definition.signature import Provider
from handrail.errors import HandrailError
from handrail.models.base import ToolSpec
from handrail.models.prompts import as_text
from handrail.patterns.agent.mcp_results import convert_result
from handrail.patterns.agent.tools import Call, ToolDefinition, Toolset, ToolSource, require_approval
from handrail.patterns.approval.flow import Approval
from handrail.runtime.frame import Frame
from handrail.runtime.plan import DEFAULT_STEP_TIMEOUT, Policy, Profile
from handrail.runtime.playback import TOOL_LIST_PREFIX, get_playback
from handrail.runtime.timeouts import await_result
from handrail.serialization.contracts import Payload, get_contract
from handrail.source_locations import locate_definition

if TYPE_CHECKING:
    import asyncio

    from mcp import Client
    from mcp.types import CallToolResult

_MAX_TOOL_PAGES = 100


class McpError(HandrailError):
    """An MCP server cannot be reached, lacks a named tool, or reports that a call failed."""


class McpServer(ToolSource):
    """The tools of an MCP server. The connection is opened when a run first needs it.

    Args:
        server: A URL, or a command that serves MCP on its standard streams.
        only: The names of the tools to expose; by default all.
        repeatable: The names of the tools whose calls are never answered from an earlier result.
        pure: The names of the tools that have no side effects. An evaluation calls only these, and connects
            only if this is set, even to an empty list.
        approvals: The approval that each call requires, by tool name.
        token: The bearer token for a URL, as text or a `Secret`.
        env: Environment variables for a command, as text or `Secret`s.
        timeout: The timeout for connecting, and for each call.

    Raises:
        McpError: At run time, the server is unreachable or lacks a named tool.
    """

    def __init__(
        self,
        server: str | Sequence[str],
        *,
        only: Collection[str] | None = None,
        repeatable: Collection[str] = (),
        pure: Collection[str] | None = None,
        approvals: Mapping[str, Approval] | None = None,
        token: str | Provider | None = None,
        env: Mapping[str, str | Provider] | None = None,
        timeout: Duration = DEFAULT_STEP_TIMEOUT,
    ) -> None:
        self.source = locate_definition()
        self.url = server if isinstance(server, str) and re.match(r"https?://", server) else None
        self.command = shlex.split(server) if isinstance(server, str) else list(server)
        self.only, self.repeatable, self.approvals = only, repeatable, approvals or {}
        self.token, self.env, self.timeout = token, env or {}, to_seconds(timeout)
        self.pure = pure
        self._session: _Session | None = None
        self._lock = threading.RLock()

    def build_toolset(self, scope: Scope) -> Toolset:
        if not find_spec("mcp"):
            scope.report_problem(self.source, 'an McpServer needs the extra "handrail[mcp]".')
        if not self.command or any(
            isinstance(names, str) for names in (self.only, self.repeatable, self.pure)
        ):
            scope.report_problem(
                self.source,
                "an McpServer needs a URL or a command, and lists for only=, repeatable= and pure=.",
            )
        secrets = (value for value in (self.token, *self.env.values()) if isinstance(value, Provider))
        grants = tuple(grant for secret in secrets for grant in secret.grants)
        toolset = Toolset(
            partial(self._list_definitions, TOOL_LIST_PREFIX + scope.enter("!mcp").path.rpartition("/")[2]),
            [*{*(self.only or ()), *self.approvals}],
            grants=grants,
            timeout=self.timeout,
        )
        input_contract = get_contract(dict[str, Any])
        for name, approval in self.approvals.items():
            profile = Profile(_sanitize_tool_name(name), grants=grants) if grants else Profile()
            call = Call(
                _sanitize_tool_name(name),
                input_contract,
                partial(self._call_tool, name),
                get_contract(Any),
                profile,
                Policy(self.timeout, pure=name in (self.pure or ())),
            )
            toolset.lanes[call.name] = input_contract.annotation, require_approval(call, approval).lower
        return toolset

    def close(self) -> None:
        """Close the connection, and terminate a server that was started from a command."""
        with self._lock:
            session, self._session = self._session, None
        if session:
            await_result(session.close(), self.timeout)

    def _load_tools(self, checkpoint_key: str, frame: Frame) -> dict[str, ToolSpec]:
        """Return the server's tools. They are recorded, so that an evaluation needs no connection."""
        playback = get_playback(frame) if self.pure is None else None
        if playback and (recorded := playback.load_tool_list(frame, checkpoint_key)):
            return {name: ToolSpec(*spec) for name, spec in recorded.decode().items()}
        tools = self._ensure_session().tools
        cache_key = f"{frame.node.path}:{checkpoint_key}"
        if frame.lane.cache.get(cache_key) != tools:
            specs = {name: [spec.name, spec.description, spec.schema] for name, spec in tools.items()}
            frame.save_checkpoint(checkpoint_key, Payload.from_value(specs), {"internal": True})
            frame.lane.cache[cache_key] = tools
        return tools

    def _list_definitions(self, checkpoint_key: str, frame: Frame) -> list[ToolDefinition]:
        server_tools, pure = self._load_tools(checkpoint_key, frame), self.pure or ()
        if missing := {*(self.only or ()), *self.repeatable, *pure, *self.approvals} - server_tools.keys():
            raise McpError(
                f"the MCP server has no tool {', '.join(sorted(missing))}; it has {', '.join(server_tools)}"
            )
        return [
            ToolDefinition(
                spec,
                get_contract(dict[str, Any]),
                name in self.repeatable,
                None if name in self.approvals else partial(self._call_tool, name),
                self.timeout,
                name in pure,
            )
            for name, spec in server_tools.items()
            if self.only is None or name in self.only
        ]

    def _call_tool(self, name: str, frame: Frame, arguments: dict[str, Any]) -> Payload:
        from mcp import SessionNotFoundError

        try:
            result = self._send_call(name, arguments)
        except SessionNotFoundError:  # HTTP 404: the server rejected the request, so the tool did not run
            result = self._send_call(name, arguments)
        content = convert_result(result)
        if result.is_error:
            raise McpError(as_text(content))
        return Payload.from_value(content)

    def _send_call(self, name: str, arguments: dict[str, Any]) -> CallToolResult:
        with self._lock:
            session = self._ensure_session()
            session.call_count += 1
        try:
            return await_result(session.client.call_tool(name, arguments), self.timeout)
        except Exception as error:
            if self._is_session_lost(session, error):
                session.is_lost = True
            raise
        finally:
            with self._lock:
                session.call_count -= 1
                is_unused = session.is_lost and not session.call_count
            if is_unused:  # an earlier close would abort the concurrent calls
                await_result(session.close(), self.timeout)

    def _is_session_lost(self, session: _Session, error: Exception) -> bool:
        """Return whether `error` means that `session` is unusable, rather than that one call failed."""
        from mcp import MCPError, SessionNotFoundError
        from mcp.types import CONNECTION_CLOSED

        if not isinstance(error, MCPError):
            return not isinstance(error, TimeoutError)
        if isinstance(error, SessionNotFoundError) or error.code == CONNECTION_CLOSED:
            return True
        try:  # some servers report an expired session as HTTP 400
            await_result(session.client.list_tools(cache_mode="bypass"), self.timeout)
        except Exception as probe_error:
            return not isinstance(probe_error, TimeoutError)
        return False

    def _ensure_session(self) -> _Session:
        with self._lock:
            if not self._session or self._session.is_lost or self._session.task.done():
                token, env = (
                    _resolve_secret(self.token),
                    {name: _resolve_secret(value) for name, value in self.env.items()},
                )
                session = _Session()
                try:
                    await_result(session.open(partial(self._connect, token, env)), self.timeout)
                except Exception as error:
                    while isinstance(error, ExceptionGroup):
                        error = error.exceptions[0]
                    cause = f"{type(error).__name__}: {error}"
                    raise McpError(
                        f"the MCP server defined at {self.source} gave no tools: {cause}"
                    ) from None
                self._session = session
            return self._session

    async def _connect(self, token: str | None, env: dict[str, str], stack: AsyncExitStack) -> Client:
        import httpx2
        from mcp import Client, StdioServerParameters
        from mcp.client.streamable_http import streamable_http_client

        if not self.url:
            program, *arguments = self.command
            parameters = StdioServerParameters(command=program, args=arguments, env=_get_lambda_paths() | env)
            return await stack.enter_async_context(Client(parameters))
        headers = {"Authorization": f"Bearer {token}"} if token else {}
        http = await stack.enter_async_context(httpx2.AsyncClient(headers=headers, timeout=self.timeout))
        return await stack.enter_async_context(Client(streamable_http_client(self.url, http_client=http)))


class _Session:
    """A shared connection. One task owns it, since the SDK requires the opening task to close it."""

    client: Client
    task: asyncio.Task[None]

    def __init__(self) -> None:
        self.tools: dict[str, ToolSpec] = {}
        self.call_count = 0  # of calls in flight
        self.is_lost = False

    async def open(self, connect: Callable[[AsyncExitStack], Awaitable[Client]]) -> None:
        import asyncio

        ready, self._closing = asyncio.get_running_loop().create_future(), asyncio.Event()

        async def run_session() -> None:
            async with AsyncExitStack() as stack:
                self.client = await connect(stack)
                await self._list_tools()
                ready.set_result(None)
                await self._closing.wait()

        self.task = asyncio.create_task(run_session())
        try:
            await asyncio.wait([ready, self.task], return_when=asyncio.FIRST_COMPLETED)
        except asyncio.CancelledError:
            self.task.cancel()
            raise
        if self.task.done():
            self.task.result()

    async def close(self) -> None:
        import asyncio

        self._closing.set()
        await asyncio.gather(self.task, return_exceptions=True)

    async def _list_tools(self) -> None:
        cursor = None
        for _ in range(_MAX_TOOL_PAGES):
            page = await self.client.list_tools(cursor=cursor)
            for entry in page.tools:
                name = _sanitize_tool_name(entry.name)
                self.tools[entry.name] = ToolSpec(name, entry.description or "", entry.input_schema)
            if not (cursor := page.next_cursor):
                return


def _sanitize_tool_name(name: str) -> str:
    """Return `name` in the form that model providers accept; MCP also allows dots and longer names."""
    return re.sub(r"[^A-Za-z0-9_-]", "_", name)[:64]


def _resolve_secret(value: str | Provider | None) -> Any:
    return value.provide(str) if isinstance(value, Provider) else value


def _get_lambda_paths() -> dict[str, str]:
    """Return the variables through which a subprocess finds the Lambda layers; the SDK passes on neither."""
    if "LAMBDA_TASK_ROOT" not in os.environ:
        return {}
    return {"PYTHONPATH": os.pathsep.join(sys.path), "LD_LIBRARY_PATH": os.environ.get("LD_LIBRARY_PATH", "")}
