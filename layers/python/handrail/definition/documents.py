"""`File`: an image, PDF or other document that is kept in the store and passed by reference."""

import re
from collections.abc import Iterator
from dataclasses import is_dataclass
from decimal import Decimal
from typing import Any

from pydantic import BaseModel, ConfigDict, model_validator

from handrail.errors import InvalidInputError, NotFoundError
from handrail.runtime import uploads
from handrail.runtime.current_lane import CURRENT_LANE
from handrail.runtime.lane import Lane
from handrail.serialization.contracts import Contract, Payload
from handrail.stores.base import Store


class File(BaseModel):
    """A reference to an uploaded file.

    Attributes:
        id: The id that the upload returned.
        name: The file's name.
        media_type: The media type, derived from the extension of `name`.
        size: The size in bytes.
    """

    model_config = ConfigDict(frozen=True)

    id: str
    name: str = ""
    media_type: str = ""
    size: int = 0

    @model_validator(mode="before")
    @classmethod
    def _resolve_upload(cls, value: Any) -> Any:
        """Trust only the id: in a run, the other fields are read from the upload's record."""
        if isinstance(value, File):
            return value
        file_id = value.get("id") if isinstance(value, dict) else value
        if not isinstance(file_id, str) or not re.fullmatch(uploads.ID, file_id):
            raise ValueError("a file is named by the id that its upload gave, never by a path or URL")
        if not (lane := CURRENT_LANE.get()):
            return value if isinstance(value, dict) else {"id": file_id}
        if file_id not in lane.cache:
            if not (upload := uploads.find_file(lane.store, lane.workflow, file_id)):
                raise ValueError(f'{file_id} was not uploaded for workflow "{lane.workflow}", or was erased')
            uploads.add_reference(lane.store, file_id, lane.run_id)
            lane.cache[file_id] = upload
        return lane.cache[file_id]

    @classmethod
    def create(cls, data: bytes, name: str) -> File:
        """Store a file from inside a step. It is erased with the run.

        Args:
            data: The content.
            name: The file's name, whose extension determines the media type.

        Returns:
            The reference to the stored file.

        Raises:
            InvalidInputError: The caller is not a step, or the upload is rejected.
        """
        if not (lane := CURRENT_LANE.get()):
            raise InvalidInputError("File.create works inside a step; elsewhere use engine.upload")
        return cls(**uploads.put_file(lane.store, lane.workflow, data, name, lane.run_id))

    def read(self, store: Store | None = None) -> bytes:
        """Read the file's content.

        Args:
            store: `engine.store`. Required outside a step.

        Returns:
            The content.

        Raises:
            InvalidInputError: `store` is omitted outside a step.
            NotFoundError: The file does not exist or was erased.
        """
        lane = CURRENT_LANE.get()
        if not (store := store or (lane.store if lane else None)):
            raise InvalidInputError("outside a step, read a file with file.read(engine.store)")
        if (data := store.get_blob(uploads.get_blob_key(self.id))) is None:
            raise NotFoundError(f"there is no file {self.id}; it may have been erased")
        return data

    def __str__(self) -> str:
        return self.name or self.id


def upload_file(store: Store, workflow: str, data: bytes, name: str) -> File:
    """Store a file that only runs of `workflow` can use. The extension of `name` sets its media type."""
    return File(**uploads.put_file(store, workflow, data, name))


def copy_files(lane: Lane, value: Any, contract: Contract[Any], workflow: str, run_id: str) -> Any:
    """Return `value`, which a step of `lane` holds, with copies of its Files for a new run of `workflow`."""
    if workflow == lane.workflow or not (files := find_files(value)):
        return value
    store, payload = lane.store, contract.serialize(value, "input")
    data, has_started = payload.data, Lane.find(store, run_id) is not None
    for file in files:
        copy_id = uploads.derive_copy_id(file.id, run_id)
        if not has_started:  # else the copy exists, or was erased with that run
            # As a file that the step created, so that it is deleted even if the new run never starts.
            uploads.put_file(store, workflow, file.read(store), file.name, lane.run_id, copy_id)
            uploads.add_reference(store, copy_id, run_id)
        data = data.replace(f'"id":"{file.id}"'.encode(), f'"id":"{copy_id}"'.encode())
    with CURRENT_LANE.set(None):  # the workflow of `lane` cannot use the copies
        return contract.deserialize(Payload(data, payload.type), "input")


_SCALAR_TYPES = frozenset({str, int, float, bool, type(None), Decimal})


def find_files(value: Any) -> list[File]:
    """Return the distinct Files at any depth of `value`, in order."""
    return list(dict.fromkeys(_iter_files(value)))


def _iter_files(value: Any) -> Iterator[File]:
    if isinstance(value, File):
        yield value
        return
    if isinstance(value, BaseModel):
        value = vars(value) | (value.model_extra or {})
    elif is_dataclass(value):
        value = [getattr(value, name) for name in value.__dataclass_fields__]
    if isinstance(value, dict | list | tuple | set | frozenset):
        for part in value.values() if isinstance(value, dict) else value:
            if type(part) not in _SCALAR_TYPES:
                yield from _iter_files(part)
