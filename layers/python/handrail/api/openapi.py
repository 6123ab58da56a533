"""The OpenAPI document: every route, and a start operation with the schemas of each visible workflow."""

import copy
import inspect
import re
from functools import cache
from importlib.metadata import version
from typing import Any

from pydantic import TypeAdapter

from handrail.api import pages, problems, responses
from handrail.api.calls import Call
from handrail.api.routes.workflows import list_visible_workflows
from handrail.api.routing import ROUTES, Route, RouteGroup

Json = dict[str, Any]

_SCHEMA_PREFIX = "#/components/schemas/"
_START_PATH = "/workflows/{workflow}/runs"
_SCHEMES = {
    "token": {"type": "http", "scheme": "bearer"},
    "jwt": {"type": "http", "scheme": "bearer", "bearerFormat": "JWT"},
    "iam": {
        "type": "apiKey",
        "in": "header",
        "name": "Authorization",
        "x-amazon-apigateway-authtype": "awsSigv4",
    },
}
_HEADERS = {
    "Handrail-Role": "Which of the caller's roles to act in",
    "Idempotency-Key": "A request that is sent again with the same key takes effect once",
}

routes = RouteGroup("openapi")


class Document(responses.ResponseModel):
    openapi: str
    info: Json
    paths: Json
    components: Json
    security: list[Json]


@routes.add("GET /openapi.json", "get_openapi")
def get_openapi(call: Call) -> Document:
    """Get this document."""
    paths, schemas = copy.deepcopy(_describe_routes())
    for name in filter(call.caller.is_staff, list_visible_workflows(call)):
        description = call.engine.describe(name)
        input_schema, output_schema = (
            _register_workflow_schema(description[f"{side}_schema"], f"{name}.{side}", schemas)
            for side in ("input", "output")
        )
        start = copy.deepcopy(paths[_START_PATH]["post"])
        start |= {"operationId": f"start_{name}_run", "summary": f"Start a run of {name}."}
        start["parameters"] = [entry for entry in start["parameters"] if entry["in"] != "path"]
        start["requestBody"] = {"required": True, "content": _build_content(input_schema)}
        output = {"properties": {"output": {"anyOf": [output_schema, {"type": "null"}]}}}
        start["responses"]["202"]["content"] = _build_content(
            {"allOf": [{"$ref": f"{_SCHEMA_PREFIX}Run"}, output]}
        )
        paths[_START_PATH.format(workflow=name)] = {"post": start}
    security_schemes = {"caller": _SCHEMES[call.authenticator.sign_in.auth]}
    return Document(
        openapi="3.1.0",
        info={"title": "Handrail", "version": version("handrail")},
        paths=paths,
        components={"schemas": schemas, "securitySchemes": security_schemes},
        security=[{"caller": []}],
    )


@cache
def _describe_routes() -> tuple[Json, Json]:
    paths: Json = {}
    schemas: Json = {}
    for route in ROUTES:
        if route.media_type != pages.FILE:
            path = re.sub(r"<(\w+)>", r"{\1}", route.path)
            paths.setdefault(path, {})[route.method.lower()] = _describe_operation(route, schemas)
    return paths, schemas


def _describe_operation(route: Route, schemas: Json) -> Json:
    query, string_schema = route.query.model_json_schema(), {"type": "string"}
    headers = ["Handrail-Role"] * (not route.is_public) + ["Idempotency-Key"] * route.is_idempotent
    parameters = [
        *(
            {"name": name, "in": "path", "required": True, "schema": string_schema}
            for name in route.path_parameters
        ),
        *(
            {
                "name": name,
                "in": "query",
                "required": name in query.get("required", ()),
                "schema": _remove_null_type(schema),
            }
            for name, schema in query["properties"].items()
        ),
        *(
            {"name": name, "in": "header", "description": _HEADERS[name], "schema": string_schema}
            for name in headers
        ),
    ]
    success_content = (
        {route.media_type: {}}
        if route.media_type
        else _build_content(_register_model(route.response_model, schemas))
    )
    error_response = {
        "description": "Client error",
        "content": _build_content(_register_model(responses.Problem, schemas), problems.MEDIA_TYPE),
    }
    operation: Json = {
        "operationId": route.operation_id,
        "summary": inspect.getdoc(route.handler),
        "tags": [route.tag],
        "parameters": parameters,
        "responses": {
            str(route.status): {"description": "Success", "content": success_content},
            "4XX": error_response,
        },
    }
    if "body" in route.hints:
        operation["requestBody"] = {"content": _build_content(_register_model(route.hints["body"], schemas))}
    if "upload" in route.hints:
        binary = _build_content({"type": "string", "format": "binary"}, "application/octet-stream")
        operation["requestBody"] = {"required": True, "content": binary}
    return operation | ({"security": []} if route.is_public else {})


def _remove_null_type(schema: Json) -> Json:
    """Remove the null alternative from a query parameter's schema, since a query cannot express null."""
    keywords = {
        key: value for key, value in schema.items() if key not in ("anyOf", "title") and value is not None
    }
    return {**schema.get("anyOf", [{}])[0], **keywords}


def _register_model(annotation: Any, schemas: Json) -> Json:
    """Return the schema of `annotation`, adding its named models to `schemas`."""
    schema = TypeAdapter(annotation).json_schema(ref_template=_SCHEMA_PREFIX + "{model}")
    schemas.update(schema.pop("$defs", {}))
    if not schema.get("title", "").isidentifier():
        return schema
    schemas[schema["title"]] = schema
    return {"$ref": _SCHEMA_PREFIX + schema["title"]}


def _register_workflow_schema(schema: Json, name: str, schemas: Json) -> Json:
    """Add a workflow's schema to `schemas` under `name`, so that equally named models do not collide."""

    def rewrite_references(part: Any) -> Any:
        if isinstance(part, dict):
            return {
                key: value.replace("#/$defs/", f"{_SCHEMA_PREFIX}{name}.")
                if key == "$ref" and isinstance(value, str)
                else rewrite_references(value)
                for key, value in part.items()
                if key != "discriminator" or "propertyName" not in value
            }
        return [rewrite_references(item) for item in part] if isinstance(part, list) else part

    rewritten = rewrite_references(schema)
    schemas.update({f"{name}.{model}": inner for model, inner in rewritten.pop("$defs", {}).items()})
    schemas[name] = rewritten
    return {"$ref": _SCHEMA_PREFIX + name}


def _build_content(schema: Json, media_type: str = "application/json") -> Json:
    return {media_type: {"schema": schema}}
