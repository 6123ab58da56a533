"""Checks a handler's AWS call against its role in the template, which moto does not do reliably."""

from collections.abc import Iterable
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from moto.stepfunctions.parser.models import stepfunctions_parser_backends

from handrail.testing.aws_template import ACCOUNT

_BEDROCK_ACTIONS = {"CountTokens": "CountTokens", "ConverseStream": "InvokeModelWithResponseStream"}


class Access(NamedTuple):
    action: str
    resource: str
    context: dict[str, list[str]]


def derive_access(service: str, operation: str, parameters: dict[str, Any], region: str) -> Access:
    def format_arn(resource: str, namespace: str = service) -> str:
        return f"arn:aws:{namespace}:{region}:{ACCOUNT}:{resource}"

    action, context = f"{service}:{operation}", {}
    match service:
        case "dynamodb":
            resource = format_arn(
                f"table/{parameters['TableName']}"
                + (f"/index/{i}" if (i := parameters.get("IndexName")) else "")
            )
            item = parameters.get("Item") or parameters.get("Key") or {}
            leading_keys = [item["pk"].get("S", "")] if isinstance(item.get("pk"), dict) else []
            context = {"dynamodb:Attributes": list(item), "dynamodb:LeadingKeys": leading_keys}
        case "s3":
            resource = f"arn:aws:s3:::{parameters['Bucket']}" + (
                f"/{parameters['Key']}" if "Key" in parameters else ""
            )
        case "events":
            resource = format_arn(f"event-bus/{parameters['Entries'][0].get('EventBusName', 'default')}")
        case "stepfunctions":
            action, resource = f"states:{operation}", parameters.get("stateMachineArn", "*")
            tags = stepfunctions_parser_backends[ACCOUNT][region].list_tags_for_resource(resource)
            context = {f"aws:ResourceTag/{tag['key']}": [tag["value"]] for tag in tags["tags"]}
        case "lambda":
            action, resource = "lambda:InvokeFunction", parameters["FunctionName"]
        case "ssm":
            resource = format_arn(f"parameter{parameters.get('Name') or parameters['Path']}")
        case "sns":
            resource = parameters["TopicArn"]
        case "sqs":
            action, resource = (
                action.removesuffix("Batch"),
                format_arn(parameters["QueueUrl"].rpartition("/")[2]),
            )
        case "secretsmanager":
            name = parameters["SecretId"]
            resource = name if name.startswith("arn:") else format_arn(f"secret:{name}-AbCdEf")
        case "bedrock-runtime":
            action = "bedrock:" + _BEDROCK_ACTIONS.get(operation, "InvokeModel")
            is_profile = parameters["modelId"].count(".") > 1
            resource = format_arn(f"inference-profile/{parameters['modelId']}", "bedrock")
            resource = (
                resource
                if is_profile
                else f"arn:aws:bedrock:{region}::foundation-model/{parameters['modelId']}"
            )
        case _:
            resource = "*"
    return Access(action, resource, context)


def is_permitted(statements: Iterable[dict[str, Any]], access: Access) -> bool:
    effects = {
        statement["Effect"]
        for statement in statements
        if _matches(access.action, statement["Action"]) and _matches(access.resource, statement["Resource"])
        if all(
            _is_condition_met(operator, keys, access)
            for operator, keys in statement.get("Condition", {}).items()
        )
    }
    return effects == {"Allow"}


def _is_condition_met(operator: str, keys: dict[str, Any], access: Access) -> bool:
    quantifier = all if operator.startswith("ForAllValues") else any  # only ForAllValues passes a missing key
    return all(
        quantifier(_matches(value, allowed) for value in access.context.get(key, []))
        for key, allowed in keys.items()
    )


def _matches(value: str, patterns: str | list[str]) -> bool:
    return any(
        fnmatchcase(value, pattern) for pattern in ([patterns] if isinstance(patterns, str) else patterns)
    )
