"""The console's static files and sign-in configuration. They contain no run data, so they are public."""

import mimetypes
from functools import lru_cache
from hashlib import sha256
from pathlib import Path
from urllib.parse import urlsplit

from aws_lambda_powertools.event_handler import Response

from handrail.api import responses
from handrail.api.calls import Call
from handrail.api.routing import HttpResponse, RouteGroup
from handrail.errors import NotFoundError

CONSOLE = Path(__file__).with_name("console")
FILE = "*/*"

_CONTENT_SECURITY_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' data: blob:; font-src 'self'; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; connect-src 'self'"
)

routes = RouteGroup("pages")


@routes.add("GET /config", "get_config", public=True)
def get_config(call: Call) -> responses.SignInConfig:
    """Get the sign-in configuration."""
    return responses.SignInConfig(**call.authenticator.sign_in._asdict())


@routes.add("GET /", "console", media_type=FILE, public=True)
def serve_index(call: Call) -> HttpResponse:
    return serve_file(call, "index.html")


@routes.add("GET /console/<directory>/<name>", "console_file_in_directory", media_type=FILE, public=True)
def serve_nested_file(call: Call, directory: str, name: str) -> HttpResponse:
    return serve_file(call, f"{directory}/{name}")


@routes.add("GET /console/<name>", "console_file", media_type=FILE, public=True)
def serve_file(call: Call, name: str) -> HttpResponse:
    files = {path.relative_to(CONSOLE).as_posix(): path for path in CONSOLE.rglob("*") if path.is_file()}
    if name not in files:
        raise NotFoundError(f'the console has no file "{name:.100}"')
    content, etag = _read_file(files[name], files[name].stat().st_mtime_ns)
    sign_in = call.authenticator.sign_in
    urls = map(urlsplit, filter(None, [sign_in.issuer, *sign_in.origins]))
    policy = " ".join([_CONTENT_SECURITY_POLICY, *(f"{url.scheme}://{url.netloc}" for url in urls)])
    headers = {"Content-Security-Policy": policy, "Cache-Control": "no-cache", "ETag": etag, "Vary": "Accept"}
    if call.headers.get("if-none-match") == etag:
        return Response(304, None, "", headers)
    return Response(200, mimetypes.guess_type(name)[0] or "application/octet-stream", content, headers)


@lru_cache(maxsize=64)
def _read_file(path: Path, modified_ns: int) -> tuple[bytes, str]:
    """Return the file's content and ETag. `modified_ns` invalidates the cache."""
    content = path.read_bytes()
    return content, f'W/"{sha256(content).hexdigest()[:20]}"'
