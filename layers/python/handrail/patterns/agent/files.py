"""Attaches the files of an agent's input and tool results to its conversation."""

from collections.abc import Iterator
from contextlib import suppress

from handrail.definition.documents import File
from handrail.models.base import IMAGE_MEDIA_TYPES, Document, Image, Text
from handrail.runtime import uploads
from handrail.runtime.lane import Lane

MAX_RESULT_LENGTH = 100_000  # characters that a model is shown
_MAX_FILES_PER_RESULT = 20


def build_attachment(file: File, data: bytes) -> Image | Document:
    """Return the block that shows `file`, whose content is `data`, to a model."""
    if file.media_type.startswith("image/"):
        return Image(data, file.media_type)
    if file.media_type.startswith("text/"):
        data = _convert_to_utf8(data)
    return Document(data, file.media_type, file.name)


def attach_result_files(lane: Lane, result: str, attached_ids: set[str]) -> Iterator[Text | Image | Document]:
    """Yield a label and the content of each file in a tool's `result`, and add it to `attached_ids`."""
    file_ids = sorted(uploads.find_file_ids(result.encode()) - attached_ids, key=result.index)
    for file_id in file_ids[:_MAX_FILES_PER_RESULT]:
        fields = uploads.find_file(lane.store, lane.workflow, file_id)
        if fields and (data := lane.store.get_blob(uploads.get_blob_key(file_id))):
            attached_ids.add(file_id)
            yield Text(f"The content of {file_id}, from a tool result:")
            yield _build_content(File(**fields), data)
    if len(file_ids) > _MAX_FILES_PER_RESULT:
        yield Text(f"[only the first {_MAX_FILES_PER_RESULT} of a result's {len(file_ids)} files are shown]")


def clip_result(text: str) -> str:
    """Return at most MAX_RESULT_LENGTH characters of `text`, with a note if some were removed."""
    if len(text) <= MAX_RESULT_LENGTH:
        return text
    return f"{text[:MAX_RESULT_LENGTH]} [cut short: the whole has {len(text):,} characters]"


def _convert_to_utf8(data: bytes) -> bytes:
    """Re-encode `data` as UTF-8, since providers decode all text documents as that."""
    with suppress(UnicodeDecodeError):
        return data.decode().encode()
    import chardet  # slow to import

    return data.decode(chardet.detect(data)["encoding"] or "utf-8", errors="replace").encode()


def _build_content(file: File, data: bytes) -> Text | Image | Document:
    if file.media_type not in (*IMAGE_MEDIA_TYPES, "application/pdf") and b"\0" not in data:
        with suppress(UnicodeDecodeError):
            return Text(clip_result(data.decode("utf-8-sig")))
    return build_attachment(file, data)
