"""The search index in DynamoDB: items of the index table, sharded by run id and ordered by term."""

import zlib
from collections.abc import Sequence
from itertools import chain

from pydantic_core import from_json, to_json

from handrail.aws_clients import map_in_parallel
from handrail.stores.base import SearchEntry, SearchStore
from handrail.stores.dynamodb.schema import DOCUMENT_PREFIX
from handrail.stores.dynamodb.table import Item, Table

_SHARDS = 16  # by run id, so that a common term is no hot key


class DynamoSearch(SearchStore):
    table: Table

    def put_search_entries(self, entries: Sequence[SearchEntry]) -> None:
        map_in_parallel(self.table.put, (_make_key(entry) | {"data": to_json(entry)} for entry in entries))

    def delete_search_entries(self, entries: Sequence[SearchEntry]) -> None:
        map_in_parallel(self.table.delete, map(_make_key, entries))

    def find_search_entries(self, prefix: str, limit: int) -> list[SearchEntry]:
        # One budget for all shards: the threads take its items in turn.
        budget = iter(range(limit))

        def query_shard(shard: int) -> list[SearchEntry]:
            items = self.table.query(
                "#pk = :shard AND begins_with(#sk, :prefix)", shard=_format_partition(shard), prefix=prefix
            )
            return [SearchEntry(*from_json(item["data"])) for item, _ in zip(items, budget, strict=False)]

        return list(chain(*map_in_parallel(query_shard, range(_SHARDS))))


def _make_key(entry: SearchEntry) -> Item:
    return {"pk": _format_partition(zlib.crc32(entry.run_id.encode()) % _SHARDS), "sk": entry.key}


def _format_partition(shard: int) -> str:
    return f"{DOCUMENT_PREFIX}search/{shard}"
