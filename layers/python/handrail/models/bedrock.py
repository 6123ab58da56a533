"""Amazon Bedrock, through Converse."""

from typing import TYPE_CHECKING, Any

from handrail.models.base import IMAGE_MEDIA_TYPES
from handrail.models.provider import ProviderModel

if TYPE_CHECKING:
    from handrail.models.adapter.client import ModelClient

_MEDIA_TYPES = (
    *IMAGE_MEDIA_TYPES,
    "application/pdf",
    "application/msword",
    "application/vnd.ms-excel",
    "application/vnd.openxmlformats-officedocument.spreadsheetml.sheet",
    "application/vnd.openxmlformats-officedocument.wordprocessingml.document",
)


class BedrockModel(ProviderModel):
    """A model behind Amazon Bedrock's Converse API.

    Args:
        model_id: The model or inference profile id.
        session: A boto3 session; by default a new one.
    """

    def __init__(self, model_id: str, *, session: Any = None) -> None:
        super().__init__("bedrock", model_id)
        self._session = session

    def accepts_media_type(self, media_type: str) -> bool:
        return media_type in _MEDIA_TYPES or media_type.startswith("text/")

    def _create_client(self) -> ModelClient:
        from handrail.models.adapter.bedrock import BedrockClient

        return BedrockClient(self.name, self.model_id, self._session)
