"""The command that starts the MCP server of the tests."""

import sys
from pathlib import Path

COMMAND = [sys.executable, str(Path(__file__).with_name("mcp_server.py"))]
