"""The local HTTP server: bound to loopback, with a bearer token and a thread that fires timers."""

import asyncio
import logging
import os
import secrets
import socket
import threading
from base64 import b64decode, b64encode
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Self

import uvicorn

from handrail.api import problems, resolver
from handrail.api.access import Authenticator, Caller, Event, Grant, NotSignedInError, SignIn
from handrail.api.backend import Backend
from handrail.api.calls import Call, DeferredWait
from handrail.api.event_streams import EventStream
from handrail.api.local import ServingEngine
from handrail.api.routing import MAX_BODY_BYTES, build_json_response
from handrail.api.stream_writer import Message, Receive, Send, build_response_start, write_stream
from handrail.api.waiting import RunWaiter
from handrail.errors import InvalidInputError
from handrail.formats.structured import make_size_error
from handrail.journal.records import Actor

HOST = "127.0.0.1"
_THREAD_COUNT = 32
_SWEEP_SECONDS = 0.5
_BACKLOG = 2048
_KEEP_ALIVE_SECONDS = 60

logger = logging.getLogger("handrail")


class TokenAuthenticator(Authenticator):
    """Authenticates every request that has `token` as `caller`."""

    sign_in = SignIn("token")

    def __init__(self, token: str, caller: Caller) -> None:
        self._token, self._caller = token.encode(), caller

    def authenticate(self, event: Event) -> Caller:
        scheme, _, token = event["headers"].get("authorization", "").partition(" ")
        if scheme.lower() != "bearer" or not secrets.compare_digest(token.strip().encode(), self._token):
            raise NotSignedInError(
                "send the token that `handrail serve` printed, as Authorization: Bearer TOKEN"
            )
        return self._caller


class Server:
    """Serves the API and the console inside a `with` block, at `url`.

    Connections are handled on an event loop. A request occupies a thread only while its route runs.

    Args:
        engine: The engine whose workflows and runs are served.
        port: The loopback port; 0 selects a free one.
        token: The bearer token; by default a random one, available as `token`.
        actor: The actor of requests that have the token; by default the engine's caller.
        authenticator: Replaces authentication by token.

    Raises:
        InvalidInputError: On entering the block, if `port` cannot be bound.
    """

    def __init__(
        self,
        engine: Backend,
        *,
        port: int = 0,
        token: str | None = None,
        actor: Actor | None = None,
        authenticator: Authenticator | None = None,
    ) -> None:
        self.engine, self.token = engine, token or secrets.token_urlsafe(32)
        self.authenticator = authenticator or TokenAuthenticator(
            self.token, Caller(actor or engine.caller(), [Grant()])
        )
        self._port, self._waiter = port, RunWaiter(engine)
        config = uvicorn.Config(
            self._handle_request,
            interface="asgi3",
            lifespan="off",
            ws="none",
            backlog=_BACKLOG,
            log_config=None,
            access_log=False,  # a path may hold a callback token
            proxy_headers=False,  # the audit trail records the peer's address, which a header must not set
            server_header=False,
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=1,
        )
        self._http = uvicorn.Server(config)
        self._stopping = threading.Event()
        self._threads = [threading.Thread(target=self._run_event_loop, daemon=True)]
        if isinstance(engine, ServingEngine):  # a stack has its own sweeper
            self._threads.append(threading.Thread(target=self._sweep, args=[engine], daemon=True))

    def __enter__(self) -> Self:
        try:
            self._socket = socket.create_server((HOST, self._port), backlog=_BACKLOG)
        except OSError as error:
            raise InvalidInputError(f"cannot listen on port {self._port}: {error}") from None
        # Accepted sockets inherit this. Without it a body waits for the acknowledgement of its headers.
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        port = self._socket.getsockname()[1]
        self.url = f"http://{HOST}:{port}"
        self._origins = {self.url, f"http://localhost:{port}"}
        if public_url := os.environ.get("HANDRAIL_PUBLIC_URL"):  # a proxy or tunnel in front of this server
            self._origins.add("/".join(public_url.lower().split("/")[:3]))
        self._hosts = {origin.partition("://")[2] for origin in self._origins}
        for thread in self._threads:
            thread.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._stopping.set()
        self._waiter.close()
        self._http.should_exit = True
        for thread in self._threads:
            thread.join()

    def _run_event_loop(self) -> None:
        loop = asyncio.new_event_loop()
        loop.set_default_executor(ThreadPoolExecutor(_THREAD_COUNT, "handrail-http"))
        try:
            loop.run_until_complete(self._http.serve([self._socket]))
        finally:
            loop.close()  # unlike `asyncio.run`, it does not wait for a route that is still running

    def _sweep(self, engine: ServingEngine) -> None:
        work: Callable[[], object] = engine.recover_interrupted_runs
        while not self._stopping.is_set():
            try:
                work()
                work = engine.sweep
            except Exception:
                logger.exception("Timers could not be fired")
            self._stopping.wait(_SWEEP_SECONDS)

    async def _handle_request(self, scope: Message, receive: Receive, send: Send) -> None:
        content = await _read_body(receive)
        if content is None:
            return
        result, stream = await self._respond(scope, content)
        if stream:
            await write_stream(stream, result["headers"], receive, send, self._stopping.is_set)
            return
        body = b64decode(result["body"]) if result.get("isBase64Encoded") else result["body"].encode()
        headers = result["headers"] | {"Content-Length": str(len(body))}
        await send(build_response_start(result["statusCode"], headers))
        await send({"type": "http.response.body", "body": body})

    async def _respond(self, scope: Message, content: bytes) -> tuple[dict[str, Any], EventStream | None]:
        """Return the route's result, and the stream that is its body, if any."""
        headers = _decode_headers(scope)
        if problem := self._check_request(headers, content):
            return problem, None
        path, query = scope["raw_path"].decode("latin-1"), scope["query_string"].decode("latin-1")
        http = {"method": scope["method"], "path": path, "sourceIp": (scope["client"] or [None])[0]}
        event = {
            "version": "2.0",
            "rawPath": path,
            "rawQueryString": query,
            "headers": headers,
            "requestContext": {"stage": "$default", "http": http},
            "body": b64encode(content).decode(),
            "isBase64Encoded": True,
        }
        call = Call(self.engine, self.authenticator, event, defer_waits=True)
        streams: list[EventStream] = []

        def defer_stream(stream: EventStream) -> EventStream:
            streams.append(stream)
            return stream

        result = await asyncio.to_thread(resolver.respond, call, defer_stream)
        if call.deferred_wait and result["statusCode"] < 300:
            return await self._complete_wait(call.deferred_wait, result), None
        return result, streams[0] if streams else None

    def _check_request(self, headers: dict[str, str], content: bytes) -> dict[str, Any] | None:
        if len(content) > MAX_BODY_BYTES:
            return problems.build_problem_result(413, str(make_size_error("the body", MAX_BODY_BYTES)))
        # Another site's page can reach loopback through the user's browser, also by DNS rebinding.
        if headers.get("host", "").lower() not in self._hosts:
            return problems.build_problem_result(403, f"the Host header must match {self.url}")
        if headers.get("origin", self.url) not in self._origins:
            return problems.build_problem_result(403, "cross-origin requests are not allowed")
        return None

    async def _complete_wait(self, wait: DeferredWait, result: dict[str, Any]) -> dict[str, Any]:
        """Return the route's `result` with the body that it has once the wait is over."""
        try:
            run = await self._waiter.wait_for_run(wait.run_id, wait.deadline)
            return result | {
                "body": await asyncio.to_thread(lambda: build_json_response(wait.render(run)).body)
            }
        except Exception as error:
            response = problems.to_problem_response(error)
            headers = result["headers"] | response.headers
            return {"statusCode": response.status_code, "headers": headers, "body": response.body}


async def _read_body(receive: Receive) -> bytes | None:
    """Stop once the body exceeds MAX_BODY_BYTES. Returns None if the client disconnected first."""
    content = bytearray()
    while (message := await receive())["type"] == "http.request":
        content += message["body"]
        if not message["more_body"] or len(content) > MAX_BODY_BYTES:
            return bytes(content)
    return None


def _decode_headers(scope: Message) -> dict[str, str]:
    """Repeated headers are joined with commas, as API Gateway joins them."""
    values: dict[str, list[str]] = {}
    for name, value in scope["headers"]:
        values.setdefault(name.decode("latin-1"), []).append(value.decode("latin-1"))
    return {name: ",".join(parts) for name, parts in values.items()}
