"""The table that a router uses right now: the deployed one, or one that was published over it."""

import logging
from collections.abc import Callable
from typing import Any

from handrail import clock
from handrail.errors import DefinitionError, InvalidInputError, Problem, RefusedError, StoreError
from handrail.rules.conditions import Diagnostic
from handrail.rules.io.document import as_json
from handrail.rules.table import DecisionTable
from handrail.runtime.published_versions import (
    CONTENT,
    LiveVersions,
    fetch_content,
    is_older_than,
    store_content,
)
from handrail.stores.base import Store

FILE_CHECK_SECONDS = 1.0

logger = logging.getLogger("handrail")


class LiveTable(LiveVersions[DecisionTable]):
    noun = "table"

    def __init__(
        self,
        deployed: DecisionTable,
        find_errors: Callable[[DecisionTable], list[Diagnostic]],
        refresh: float,
    ) -> None:
        super().__init__(refresh)
        self.find_errors, self._deployed = find_errors, deployed
        self._file_signature, self._checked_at = _read_file_signature(deployed), clock.now()

    def load_deployed(self) -> DecisionTable:
        """Return the deployed table, reloading it if its file has changed and is valid."""
        with self._lock:
            table = self._deployed
            if table.path and is_older_than(self._checked_at, min(self.refresh, FILE_CHECK_SECONDS)):
                self._checked_at, before, self._file_signature = (
                    clock.now(),
                    self._file_signature,
                    _read_file_signature(table),
                )
                try:
                    if self._file_signature != before:
                        self._deployed = self.ensure_compatible(
                            DecisionTable.load(table.path, **table.options)
                        )
                except RefusedError as error:
                    logger.warning("%s has changed, but its last good version stays: %s", table.name, error)
            return self._deployed

    def ensure_compatible(self, version: DecisionTable) -> DecisionTable:
        if diagnostics := self.find_errors(version):
            raise DefinitionError(
                Problem(diagnostic.location, diagnostic.message) for diagnostic in diagnostics
            )
        return version

    def fetch_version(self, store: Store, digest: str) -> DecisionTable:
        return fetch_table(store, digest)

    def store_version(self, store: Store, version: DecisionTable) -> None:
        if not store.get_document(CONTENT, version.sha256):
            store_content(store, version.sha256, as_json(version.as_data()).encode())


def fetch_table(store: Store, digest: str) -> DecisionTable:
    try:
        table = DecisionTable.loads(fetch_content(store, digest), f"{digest[:12]}.json")
    except (ValueError, DefinitionError, InvalidInputError) as error:
        raise StoreError(f"the published table {digest[:12]} is damaged: {error}") from None
    if table.sha256 != digest:
        raise StoreError(f"the published table {digest[:12]} does not match its SHA-256")
    return table


def _read_file_signature(table: DecisionTable) -> Any:
    try:
        status = table.path.stat() if table.path else None
    except OSError:
        return None
    return status and (status.st_mtime_ns, status.st_size, status.st_ino)
