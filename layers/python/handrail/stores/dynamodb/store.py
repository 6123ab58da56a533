"""The AWS store: an append-only journal table, an index table and an S3 bucket."""

from collections.abc import Callable, Iterable

from handrail.aws_clients import map_in_parallel
from handrail.stores.base import Store
from handrail.stores.dynamodb.fragments import FragmentJournal
from handrail.stores.dynamodb.search import DynamoSearch
from handrail.stores.dynamodb.table import Table


class DynamoStore(FragmentJournal, DynamoSearch, Store):
    """Create one per invocation: it tracks the leases that it holds."""

    def __init__(self, journal_table: str, index_table: str, bucket: str) -> None:
        super().__init__(index_table)
        self.journal, self.bucket, self.address = Table(journal_table), bucket, index_table

    def map_reads[T, R](self, read: Callable[[T], R], items: Iterable[T]) -> list[R]:
        return map_in_parallel(read, items)
