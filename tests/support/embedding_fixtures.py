import json
import subprocess
import sys
import threading
import zlib
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from handrail.models import embedders


@pytest.fixture(scope="session")
def local_model():
    """Puts the default model in Hugging Face's cache, from a process that may leave loopback."""
    fetch = (
        "from pathlib import Path; from handrail.models.embedders import resolve_embedder; "
        "resolve_embedder('local', Path()).version"
    )
    if subprocess.run([sys.executable, "-c", fetch], capture_output=True).returncode:
        pytest.skip("the local embedder's model cannot be downloaded")


def compute_word_counts(text):
    vector = [0.0] * 128
    for word in text.split():
        vector[zlib.crc32(word.encode()) % 128] += 1
    return vector


class Embeddings(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.requests.append((self.path, body))
        if "inputText" in body:
            reply = {"embedding": compute_word_counts(body["inputText"])}
        elif "texts" in body:
            reply = {"embeddings": {"float": list(map(compute_word_counts, body["texts"]))}}
        else:
            data = [
                {"index": i, "embedding": compute_word_counts(text)} for i, text in enumerate(body["input"])
            ]
            reply = {"data": data[::-1]}
        content = json.dumps(reply if self.server.status == 200 else {}).encode()
        self.send_response(self.server.status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(content)))
        for name, value in self.server.response_headers.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(content)

    def log_message(self, *args):
        pass


@pytest.fixture
def embedding_server(monkeypatch):
    """Serves OpenAI's, Titan's and Cohere's embedding requests."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Embeddings) as server:
        server.requests, server.status, server.response_headers = [], 200, {}
        embedders._create_embedder.cache_clear()  # cached clients have a previous server's URL
        url = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setenv("OPENAI_BASE_URL", f"{url}/v1")
        monkeypatch.setenv("OPENAI_API_KEY", "none")
        monkeypatch.setenv("AWS_ENDPOINT_URL_BEDROCK_RUNTIME", url)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()
