"""A real MCP server: on its standard streams, or over HTTP if given a port."""

import os
import sys

from mcp.server import MCPServer
from mcp.server.mcpserver import Context
from mcp.server.mcpserver.exceptions import ToolError
from mcp.types import CallToolResult

server = MCPServer("warehouse", log_level="CRITICAL")
shelf = {"bolt": 12}


@server.tool()
def stock(item: str) -> int:
    """How many are on the shelf."""
    if item not in shelf:
        raise ToolError(f"we do not carry {item}")
    return shelf[item]


@server.tool(name="shelf.take")
def take(item: str, count: int) -> int:
    shelf[item] -= count
    return shelf[item]


@server.tool()
def badge(ctx: Context) -> str:
    """How the caller identified itself."""
    request = ctx.request_context.request
    credential = request.headers["authorization"] if request else os.environ["KEY"]
    return credential[::-1]  # backwards, since a result may not hold a secret


@server.tool()
def echo(result: dict) -> CallToolResult:
    """Return `result` as the whole tool result."""
    return CallToolResult.model_validate(result)


@server.tool()
def crash() -> None:
    os._exit(1)


if __name__ == "__main__":
    if len(sys.argv) > 1:
        server.run("streamable-http", host="127.0.0.1", port=int(sys.argv[1]))
    else:
        server.run()
