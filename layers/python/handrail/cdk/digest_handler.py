"""The custom resource that hashes values at deploy time. It is inlined, so it imports only the stdlib."""

import json
from hashlib import sha256
from typing import Any
from urllib.request import Request, urlopen


def compute_digest(properties: dict[str, Any]) -> str:
    return sha256(json.dumps(properties["Values"]).encode()).hexdigest()[:12]


def handle(event: dict[str, Any], context: object) -> None:
    """Answer a CloudFormation request with the digest of the resource's `Values`."""
    response = {name: event[name] for name in ("StackId", "RequestId", "LogicalResourceId")} | {
        "Status": "SUCCESS",
        "PhysicalResourceId": event.get("PhysicalResourceId", "digest"),
        "Data": {"Digest": compute_digest(event["ResourceProperties"])},
    }
    # The presigned URL is signed for an empty content type.
    request = Request(event["ResponseURL"], json.dumps(response).encode(), {"Content-Type": ""}, method="PUT")
    urlopen(request, timeout=20).close()
