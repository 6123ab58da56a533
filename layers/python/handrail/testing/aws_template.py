"""Creates a template's resources on moto through boto3, as moto's CloudFormation is incomplete."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from graphlib import TopologicalSorter
from typing import Any
from uuid import uuid4

from handrail.aws_clients import get_client, get_session
from handrail.cdk.digest_handler import compute_digest

ACCOUNT = "123456789012"

Properties = dict[str, Any]


@dataclass(frozen=True)
class Function:
    """One version of a function."""

    arn: str
    handler: str
    environment: dict[str, str]
    seconds: int
    memory: int
    role: str


@dataclass
class Deployment:
    """A stack on moto. A later deployment updates changed resources and retains removed ones."""

    name: str = field(default_factory=lambda: f"t{uuid4().hex[:8]}")
    template: Properties = field(default_factory=dict)
    functions: dict[str, Function] = field(default_factory=dict)  # by ARN, with or without a version
    # Statements, by role ARN and policy name.
    policies: dict[str, dict[str, list[Properties]]] = field(default_factory=dict)
    consumers: dict[str, tuple[str, int]] = field(default_factory=dict)  # queue URL: function ARN, batch size
    failure_queues: dict[str, str] = field(default_factory=dict)  # function version ARN: queue URL
    _created: dict[str, tuple[Properties, Properties]] = field(default_factory=dict)

    def deploy(self, template: Properties) -> None:
        self.template, resources = template, template["Resources"]
        graph = {id: set(_iter_references(resource)) & resources.keys() for id, resource in resources.items()}
        for id in TopologicalSorter(graph).static_order():
            properties, previous = self.resolve(resources[id].get("Properties", {})), self._created.get(id)
            if previous and previous[0] == properties:
                continue
            create = getattr(
                self,
                "_create_" + resources[id]["Type"].removeprefix("AWS::").replace("::", "_").lower(),
                None,
            )
            name = f"{self.name}-{id[-40:]}"
            self._created[id] = (
                properties,
                create(name, properties, previous and previous[1]) if create else {},
            )

    def resolve(self, value: Any) -> Any:
        if isinstance(value, list):
            return [self.resolve(item) for item in value]
        if not isinstance(value, dict):
            return value
        match value:
            case {"Ref": "AWS::Region"}:
                return get_session().region_name
            case {"Ref": "AWS::AccountId" | "AWS::Partition" | "AWS::URLSuffix" as name}:
                return {"AWS::AccountId": ACCOUNT, "AWS::Partition": "aws"}.get(name, "amazonaws.com")
            case {"Ref": str(id)}:
                return self._created[id][1].get("Ref", id) if id in self._created else id
            case {"Fn::GetAtt": [id, attribute]}:
                return self._created[id][1].get(attribute, f"{id}.{attribute}")
            case {"Fn::Join": [separator, parts]}:
                return separator.join(self.resolve(parts))
            case {"Fn::Split": [separator, text]}:
                return self.resolve(text).split(separator)
            case {"Fn::Select": [index, items]}:
                return self.resolve(items)[int(index)]
        return {key: self.resolve(inner) for key, inner in value.items()}

    def get_outputs(self) -> dict[str, str]:
        """Return the stack's outputs, keyed by description."""
        return {
            out.get("Description", id): self.resolve(out["Value"])
            for id, out in self.template["Outputs"].items()
        }

    def _format_arn(self, service: str, resource: str) -> str:
        return f"arn:aws:{service}:{get_session().region_name}:{ACCOUNT}:{resource}"

    def _create_custom_handraildigest(
        self, name: str, properties: Properties, previous: Properties | None
    ) -> Properties:
        return {"Digest": compute_digest(properties)}

    def _create_dynamodb_table(
        self, name: str, properties: Properties, previous: Properties | None
    ) -> Properties:
        supported = ("KeySchema", "AttributeDefinitions", "GlobalSecondaryIndexes", "BillingMode")
        if not previous:
            get_client("dynamodb").create_table(
                TableName=name, **{k: properties[k] for k in supported if k in properties}
            )
        return {"Ref": name, "Arn": self._format_arn("dynamodb", f"table/{name}")}

    def _create_s3_bucket(self, name: str, properties: Properties, previous: Properties | None) -> Properties:
        name, region = name.lower(), get_session().region_name
        if not previous:
            location = (
                {} if region == "us-east-1" else {"CreateBucketConfiguration": {"LocationConstraint": region}}
            )
            get_client("s3").create_bucket(Bucket=name, **location)
        if versioning := properties.get("VersioningConfiguration"):
            get_client("s3").put_bucket_versioning(Bucket=name, VersioningConfiguration=versioning)
        return {"Ref": name, "Arn": f"arn:aws:s3:::{name}"}

    def _create_sqs_queue(self, name: str, properties: Properties, previous: Properties | None) -> Properties:
        name, fifo = (f"{name}.fifo", {"FifoQueue": "true"}) if properties.get("FifoQueue") else (name, {})
        url = (
            previous["Ref"]
            if previous
            else get_client("sqs").create_queue(QueueName=name, Attributes=fifo)["QueueUrl"]
        )
        supported = ("VisibilityTimeout", "RedrivePolicy", "MessageRetentionPeriod")
        if attributes := {key: json.dumps(properties[key]) for key in supported if key in properties}:
            get_client("sqs").set_queue_attributes(QueueUrl=url, Attributes=attributes)
        return {"Ref": url, "Arn": self._format_arn("sqs", name), "QueueName": name}

    def _create_sns_topic(self, name: str, properties: Properties, previous: Properties | None) -> Properties:
        return {"Ref": get_client("sns").create_topic(Name=name)["TopicArn"]}

    def _create_ssm_parameter(
        self, name: str, properties: Properties, previous: Properties | None
    ) -> Properties:
        get_client("ssm").put_parameter(
            Name=properties["Name"], Value=properties["Value"], Type="String", Overwrite=True
        )
        return {"Ref": properties["Name"]}

    def _create_events_eventbus(
        self, name: str, properties: Properties, previous: Properties | None
    ) -> Properties:
        return previous or {
            "Ref": name,
            "Arn": get_client("events").create_event_bus(Name=name)["EventBusArn"],
        }

    def _create_events_rule(
        self, name: str, properties: Properties, previous: Properties | None
    ) -> Properties:
        # Moto delivers to queues only. Tests fire schedules themselves.
        queues = [target for target in properties["Targets"] if ":sqs:" in target["Arn"]]
        if queues and "EventPattern" in properties:
            bus = properties.get("EventBusName", "default")
            get_client("events").put_rule(
                Name=name, EventBusName=bus, EventPattern=json.dumps(properties["EventPattern"])
            )
            get_client("events").put_targets(Rule=name, EventBusName=bus, Targets=queues)
        return {"Ref": name, "Arn": self._format_arn("events", f"rule/{name}")}

    def _create_iam_role(self, name: str, properties: Properties, previous: Properties | None) -> Properties:
        arn = f"arn:aws:iam::{ACCOUNT}:role/{name}"
        inline = {p["PolicyName"]: p["PolicyDocument"]["Statement"] for p in properties.get("Policies", [])}
        self.policies.setdefault(arn, {}).update(inline)
        return {"Ref": name, "Arn": arn}

    def _create_iam_policy(
        self, name: str, properties: Properties, previous: Properties | None
    ) -> Properties:
        for role in properties["Roles"]:
            self.policies[f"arn:aws:iam::{ACCOUNT}:role/{role}"][name] = properties["PolicyDocument"][
                "Statement"
            ]
        return {}

    def _create_lambda_function(
        self, name: str, properties: Properties, previous: Properties | None
    ) -> Properties:
        arn = self._format_arn("lambda", f"function:{name}")
        self.functions[arn] = Function(
            arn,
            properties["Handler"],
            properties.get("Environment", {}).get("Variables", {}),
            properties.get("Timeout", 3),
            properties.get("MemorySize", 128),
            properties["Role"],
        )
        return {"Ref": name, "Arn": arn}

    def _create_lambda_version(
        self, name: str, properties: Properties, previous: Properties | None
    ) -> Properties:
        latest = self._format_arn("lambda", f"function:{properties['FunctionName']}")
        number = sum(arn.startswith(f"{latest}:") for arn in self.functions) + 1
        self.functions[f"{latest}:{number}"] = self.functions[latest]
        return {"Ref": f"{latest}:{number}", "Version": str(number)}

    def _create_lambda_alias(
        self, name: str, properties: Properties, previous: Properties | None
    ) -> Properties:
        latest = self._format_arn("lambda", f"function:{properties['FunctionName']}")
        arn = f"{latest}:{properties['Name']}"
        self.functions[arn] = self.functions[f"{latest}:{properties['FunctionVersion']}"]
        return {"Ref": arn, "AliasArn": arn}

    def _create_lambda_eventinvokeconfig(
        self, name: str, properties: Properties, previous: Properties | None
    ) -> Properties:
        function = self._format_arn("lambda", "function:{FunctionName}:{Qualifier}".format_map(properties))
        destination = properties["DestinationConfig"]["OnFailure"]["Destination"]
        self.failure_queues[function] = _get_queue_url(destination)
        return {}

    def _create_lambda_eventsourcemapping(
        self, name: str, properties: Properties, previous: Properties | None
    ) -> Properties:
        function = self._format_arn("lambda", f"function:{properties['FunctionName']}")
        self.consumers[_get_queue_url(properties["EventSourceArn"])] = function, properties["BatchSize"]
        return {}

    def _create_stepfunctions_statemachine(
        self, name: str, properties: Properties, previous: Properties | None
    ) -> Properties:
        definition = properties["DefinitionString"]
        for variable, value in properties.get("DefinitionSubstitutions", {}).items():
            definition = definition.replace(f"${{{variable}}}", value)
        if previous:
            get_client("stepfunctions").update_state_machine(
                stateMachineArn=previous["Arn"], definition=definition
            )
            return previous
        arn = get_client("stepfunctions").create_state_machine(
            name=name,
            definition=definition,
            roleArn=properties["RoleArn"],
            type=properties["StateMachineType"],
            tags=[{"key": tag["Key"], "value": tag["Value"]} for tag in properties.get("Tags", [])],
        )["stateMachineArn"]
        return {"Ref": arn, "Arn": arn, "Name": name}


def _get_queue_url(arn: str) -> str:
    return str(get_client("sqs").get_queue_url(QueueName=arn.rpartition(":")[2])["QueueUrl"])


def _iter_references(value: Any) -> Iterator[str]:
    if isinstance(value, dict):
        for key, inner in value.items():
            if key in ("Ref", "DependsOn"):
                yield from [inner] if isinstance(inner, str) else inner
            else:
                yield from inner[:1] if key == "Fn::GetAtt" else _iter_references(inner)
    elif isinstance(value, list):
        for inner in value:
            yield from _iter_references(inner)
