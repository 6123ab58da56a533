"""A DynamoDB table wrapper that converts values, paginates and raises on failed conditions."""

import re
from collections.abc import Iterator
from typing import Any

from botocore.exceptions import BotoCoreError, ClientError

from handrail.aws_clients import get_client, get_error_code
from handrail.errors import StoreError

Item = dict[str, Any]


class ConditionFailed(Exception):
    """A conditional write was rejected. `item` is the item that the table holds."""

    def __init__(self, item: Item) -> None:
        self.item = item


def send_request(service: str, operation: str, **parameters: Any) -> Any:
    """Call an AWS API, and convert its errors to ConditionFailed or StoreError."""
    try:
        response = getattr(get_client(service), operation)(**parameters)
        # Read the body here, so that an interrupted download is a StoreError and not a step's failure.
        return response | {"Body": response["Body"].read()} if "Body" in response else response
    except (BotoCoreError, ClientError) as error:
        if get_error_code(error) == "ConditionalCheckFailedException":
            raise ConditionFailed(_deserialize_item(getattr(error, "response", {}).get("Item", {}))) from None
        raise StoreError(f"the store cannot be used: {error}", code=get_error_code(error)) from error


class Table:
    """In expressions, write every attribute as #name and pass each :value as a keyword."""

    def __init__(self, name: str) -> None:
        self.name = name

    def get(self, key: Item) -> Item | None:
        response = self._send_request("get_item", {}, {}, Key=_serialize_item(key), ConsistentRead=True)
        return _deserialize_item(response["Item"]) if "Item" in response else None

    def put(self, item: Item, condition: str | None = None, **values: Any) -> Item:
        """Write `item`, and return the item that it replaced."""
        return self._write_item(
            "put_item", {"ConditionExpression": condition}, values, Item=_serialize_item(item)
        )

    def update(self, key: Item, update_expression: str, condition: str | None = None, **values: Any) -> Item:
        """Apply `update_expression`, and return the previous item."""
        expressions = {"UpdateExpression": update_expression, "ConditionExpression": condition}
        return self._write_item("update_item", expressions, values, Key=_serialize_item(key))

    def delete(self, key: Item, condition: str | None = None, **values: Any) -> Item:
        return self._write_item(
            "delete_item", {"ConditionExpression": condition}, values, Key=_serialize_item(key)
        )

    def query(
        self,
        keys: str,
        *,
        index: str | None = None,
        where: str | None = None,
        backwards: bool = False,
        page: int = 1000,
        **values: Any,
    ) -> Iterator[Item]:
        """Iterate over matching items. The read is strongly consistent unless `index` is set."""
        options = {"ScanIndexForward": not backwards, "Limit": page}
        for response in self._query_pages(keys, index, where, values, options):
            yield from map(_deserialize_item, response["Items"])

    def count(self, keys: str, *, index: str, **values: Any) -> int:
        return sum(
            response["Count"]
            for response in self._query_pages(keys, index, None, values, {"Select": "COUNT"})
        )

    def _query_pages(
        self, keys: str, index: str | None, where: str | None, values: Item, options: Item
    ) -> Iterator[Any]:
        options |= {"IndexName": index} if index else {"ConsistentRead": True}
        while True:
            expressions = {"KeyConditionExpression": keys, "FilterExpression": where}
            yield (response := self._send_request("query", expressions, values, **options))
            if "LastEvaluatedKey" not in response:
                return
            options["ExclusiveStartKey"] = response["LastEvaluatedKey"]

    def _write_item(self, operation: str, expressions: Item, values: Item, **options: Any) -> Item:
        options |= {"ReturnValues": "ALL_OLD", "ReturnValuesOnConditionCheckFailure": "ALL_OLD"}
        return _deserialize_item(
            self._send_request(operation, expressions, values, **options).get("Attributes", {})
        )

    def _send_request(self, operation: str, expressions: Item, values: Item, **options: Any) -> Any:
        expressions = {name: text for name, text in expressions.items() if text}
        text = " ".join(expressions.values())
        # DynamoDB rejects names and values that no expression uses.
        if names := re.findall(r"#(\w+)", text):
            options["ExpressionAttributeNames"] = {f"#{name}": name for name in names}
        if placeholders := re.findall(r":(\w+)", text):
            options["ExpressionAttributeValues"] = _serialize_item(
                {f":{name}": values[name] for name in placeholders}
            )
        return send_request("dynamodb", operation, TableName=self.name, **expressions, **options)


def _serialize_item(item: Item) -> Item:
    return {name: _serialize_value(value) for name, value in item.items() if value is not None}


def _serialize_value(value: Any) -> Item:
    if isinstance(value, str):
        return {"S": value}
    if isinstance(value, bytes):
        return {"B": value}
    if isinstance(value, set):
        return {"NS": [str(member) for member in value]}
    return {"N": repr(value)}


def _deserialize_item(item: Item) -> Item:
    return {name: _deserialize_value(*next(iter(attribute.items()))) for name, attribute in item.items()}


def _deserialize_value(type_code: str, content: Any) -> Any:
    if type_code == "N":
        return int(content) if content.lstrip("-").isdecimal() else float(content)
    return {int(member) for member in content} if type_code == "NS" else content
