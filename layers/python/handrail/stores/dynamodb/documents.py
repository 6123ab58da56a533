"""Documents in the index table, and blobs in S3."""

import os
from collections.abc import Callable
from itertools import islice

from handrail.errors import StoreError
from handrail.journal.records import Document
from handrail.stores.base import BlobStore, DocumentStore
from handrail.stores.dynamodb.schema import DOCUMENT_PREFIX
from handrail.stores.dynamodb.table import ConditionFailed, Item, Table, send_request

# The placeholder was deleted, or replaced by this same upload before its response was lost.
_CONDITION_ERROR_CODES = ("NoSuchKey", "PreconditionFailed", "ConditionalRequestConflict")


class DynamoDocuments(DocumentStore):
    is_partitioned = True
    table: Table

    def get_document(self, namespace: str, key: str) -> Document | None:
        item = self.table.get({"pk": DOCUMENT_PREFIX + namespace, "sk": f"D{key}"})
        return _parse_document(item) if item else None

    def list_documents(self, namespace: str, limit: int | None = None) -> list[Document]:
        items = self.table.query(
            "#pk = :namespace", namespace=DOCUMENT_PREFIX + namespace, page=limit or 1000
        )
        return [_parse_document(item) for item in islice(items, limit)]

    def compare_and_swap(self, namespace: str, key: str, version: int, data: bytes | None) -> bool:
        item_key, nonce = {"pk": DOCUMENT_PREFIX + namespace, "sk": f"D{key}"}, os.urandom(8)
        condition = "#version = :version" if version else "attribute_not_exists(#version)"
        try:
            if data is None:
                return bool(self.table.delete(item_key, condition, version=version))
            self.table.put(
                item_key | {"version": version + 1, "data": data, "nonce": nonce}, condition, version=version
            )
        except ConditionFailed as conflict:
            return conflict.item.get("nonce") == nonce
        return True


class S3Blobs(BlobStore):
    bucket: str

    def put_blob(self, key: str, data: bytes) -> None:
        send_request("s3", "put_object", Bucket=self.bucket, Key=f"files/{key}", Body=data)

    def put_blob_unless_erased(self, key: str, data: bytes, is_erased: Callable[[], bool]) -> bool:
        return self._put_object_unless_erased(f"files/{key}", data, is_erased)

    def get_blob(self, key: str) -> bytes | None:
        try:
            return self._get_object(f"files/{key}")
        except StoreError as error:
            if error.details["code"] == "NoSuchKey":
                return None
            raise

    def delete_blob(self, key: str) -> None:
        self._delete_objects(f"files/{key}", exact=True)

    def _put_object_unless_erased(self, key: str, data: bytes, is_erased: Callable[[], bool]) -> bool:
        """Upload `data`, and return True, unless an erasure has begun. The caller's role cannot delete it.

        The upload is conditional on an empty placeholder that is written before the last check. An erasure
        that begins after that check deletes the placeholder, or else the object that has replaced it.
        """
        while not is_erased():
            try:
                etag = self._create_placeholder(key)
                if is_erased():
                    break
                send_request("s3", "put_object", Bucket=self.bucket, Key=key, Body=data, IfMatch=etag)
                return True
            except StoreError as error:
                if error.details["code"] not in _CONDITION_ERROR_CODES:
                    raise
        return False

    def _create_placeholder(self, key: str) -> str:
        """Return the ETag of `key`. An existing object is kept, since a record may already refer to it."""
        location = {"Bucket": self.bucket, "Key": key}
        try:
            return str(send_request("s3", "put_object", **location, Body=b"", IfNoneMatch="*")["ETag"])
        except StoreError as error:
            if error.details["code"] != "PreconditionFailed":
                raise
        return str(send_request("s3", "get_object", **location)["ETag"])

    def _get_object(self, key: str) -> bytes:
        return bytes(send_request("s3", "get_object", Bucket=self.bucket, Key=key)["Body"])

    def _delete_objects(self, prefix: str, *, exact: bool = False) -> None:
        """Delete every version of the objects under `prefix`: the bucket is versioned."""
        # Listed again, because a conditional upload can succeed until its placeholder is deleted.
        while versions := self._list_versions(prefix, exact=exact):
            for version in versions:
                key, version_id = version["Key"], version["VersionId"]
                send_request("s3", "delete_object", Bucket=self.bucket, Key=key, VersionId=version_id)

    def _list_versions(self, prefix: str, *, exact: bool) -> list[Item]:
        versions, marker = list[Item](), dict[str, str]()
        while True:
            page = send_request("s3", "list_object_versions", Bucket=self.bucket, Prefix=prefix, **marker)
            versions += [
                version for version in page.get("Versions", []) if not exact or version["Key"] == prefix
            ]
            if not page["IsTruncated"]:
                return versions
            # A page can end between two versions of one object.
            marker = {"KeyMarker": page["NextKeyMarker"], "VersionIdMarker": page["NextVersionIdMarker"]}


def _parse_document(item: Item) -> Document:
    return Document(item["sk"][1:], item["version"], item["data"])
