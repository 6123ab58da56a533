"""The delay from a model's first token to a client of `handrail serve`, alone and beside 500 streams."""

import asyncio
import json
import os
import statistics
import tempfile
import time
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Any

from server_process import start_server_process

from handrail import Agent, Conversation, Workflow

STREAM_COUNT, SAMPLE_COUNT, THINKING_SECONDS = 500, 40, 0.1

chat = Workflow("chat", Conversation(Agent("clerk", model="openai:simulated")))


async def serve_completion(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    """Answer a Chat Completions request with a stream whose first token is the time at which it is sent."""
    head = (await reader.readuntil(b"\r\n\r\n")).lower()
    await reader.readexactly(int(head.partition(b"content-length:")[2].split()[0]))
    writer.write(b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nConnection: close\r\n\r\n")
    for finish_reason in (None, "stop"):
        await asyncio.sleep(THINKING_SECONDS)
        delta = {"content": " done" if finish_reason else str(time.perf_counter())}
        chunk = {"choices": [{"delta": delta, "finish_reason": finish_reason}]}
        writer.write(f"data: {json.dumps(chunk)}\n\n".encode())
    writer.close()


class Client:
    def __init__(self, url: str) -> None:
        self._host = url.removeprefix("http://")

    async def iter_lines(self, method: str, path: str, body: Any = None) -> AsyncIterator[bytes]:
        reader, writer = await asyncio.open_connection(*self._host.split(":"))
        content = json.dumps(body) if body else ""
        headers = f"Host: {self._host}\r\nAuthorization: Bearer token\r\nContent-Length: {len(content)}"
        writer.write(f"{method} {path} HTTP/1.0\r\n{headers}\r\n\r\n{content}".encode())
        try:
            assert b" 20" in (status_line := await reader.readline()), status_line + await reader.read()
            async for line in reader:
                yield line
        finally:
            writer.close()

    async def post(self, path: str, body: Any) -> Any:
        return json.loads([line async for line in self.iter_lines("POST", path, body)][-1])

    async def start_conversation(self) -> str:
        return (await self.post("/conversations?wait=20", {"workflow": "chat"}))["id"]

    async def send_message(self, run_id: str) -> None:
        await self.post(f"/conversations/{run_id}/messages", {"text": "Hello."})

    async def time_first_token(self, run_id: str, connected: asyncio.Event) -> float:
        """Follow the conversation through its next reply, and return the first token's delay in ms."""
        cursor, delay_ms = "now", None
        while delay_ms is None:
            async for line in self.iter_lines("GET", f"/runs/{run_id}/stream?after={cursor}"):
                if line.startswith(b"id: "):
                    cursor = line[4:].strip().decode()
                elif line.startswith(b"retry: ") and cursor != "now":
                    connected.set()
                elif b'"delta"' in line and delay_ms is None:
                    delay_ms = (time.perf_counter() - float(json.loads(line[6:])["delta"].split()[0])) * 1000
        return delay_ms

    async def open_stream(self, run_id: str) -> asyncio.Task[float]:
        task = asyncio.create_task(self.time_first_token(run_id, connected := asyncio.Event()))
        await connected.wait()
        return task

    async def print_delays(self, title: str, run_id: str) -> None:
        delays = []
        for _ in range(SAMPLE_COUNT + 1):
            stream = await self.open_stream(run_id)
            await self.send_message(run_id)
            delays.append(await stream)
        percentiles = statistics.quantiles(delays[1:], n=20)  # the first call imports the SDK
        print(
            f"First token, {title}: median {percentiles[9]:.1f} ms, 95th percentile {percentiles[18]:.1f} ms"
        )


async def measure(url: str) -> None:
    client = Client(url)
    await client.print_delays("no other stream", await client.start_conversation())
    run_ids = await asyncio.gather(*(client.start_conversation() for _ in range(STREAM_COUNT)))
    streams = await asyncio.gather(*map(client.open_stream, run_ids))
    await client.print_delays(f"{STREAM_COUNT} open streams", await client.start_conversation())
    assert not any(stream.done() for stream in streams)
    start = time.perf_counter()
    await asyncio.gather(*map(client.send_message, run_ids), *streams)
    print(f"A reply on each of the {STREAM_COUNT} streams: {time.perf_counter() - start:.1f} s in all")


async def main() -> None:
    async with await asyncio.start_server(serve_completion, "127.0.0.1", 0) as model_server:
        port = model_server.sockets[0].getsockname()[1]
        os.environ.update(OPENAI_BASE_URL=f"http://127.0.0.1:{port}/v1", OPENAI_API_KEY="none")
        with (
            tempfile.TemporaryDirectory() as directory,
            start_server_process(Path(directory, "runs.db"), f"{__file__}:chat") as url,
        ):
            await measure(url)


if __name__ == "__main__":
    asyncio.run(main())
