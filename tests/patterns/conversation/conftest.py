import pytest

from handrail.testing import ScriptedModel, use_model
from tests.support.conversations import check_requests


@pytest.fixture
def model():
    """Like the plugin's fixture, and checks that each request has a valid history."""
    with use_model(ScriptedModel()) as scripted:
        yield scripted
        check_requests(scripted)
