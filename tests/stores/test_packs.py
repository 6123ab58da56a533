"""On DynamoDB, a record and the bookkeeping records of its commit share one item."""

import pytest

from handrail import WorkflowContext, workflow
from handrail.aws_clients import get_client
from handrail.engines.verification import verify_run
from handrail.errors import StoreError
from tests.support.history import dump_stored_bytes

SECRET = "walnut-1987"


def append_mark(text: str) -> str:
    return text + "!"


@workflow
async def append_marks(text: str, ctx: WorkflowContext) -> str:
    for _ in range(2):
        text = await ctx.call(append_mark, text)
    return text


@pytest.fixture
def store(aws_engine):
    assert aws_engine.run(append_marks, SECRET, run_id="r").output == SECRET + "!!"
    return aws_engine.store


def scan_items(store):
    return get_client("dynamodb").scan(TableName=store.journal.name)["Items"]


def test_packed_records_are_read_from_any_seq(store):
    seqs = list(range(7))

    assert sorted(int(item["seq"]["N"]) for item in scan_items(store)) == [0, 1, 3, 5]
    assert [store.get_record("r", "", seq).seq for seq in seqs] == seqs
    assert store.get_record("r", "", 7) is None
    for start in range(8):
        assert [record.seq for record in store.read("r", "", start, page=1)] == seqs[start:]
        assert [record.seq for record in store.read("r", "", start, backwards=True)] == seqs[start::-1]


def test_erase_keeps_the_headers_of_a_pack(store, aws_engine):
    store.erase(store.get_record("r", "", 4))
    assert [record.salt is None for record in store.read("r", "", 3)] == [False, True, False, False]

    aws_engine.erase("r")

    assert [record.payload for record in store.read("r", "")] == [None] * 7
    assert SECRET.encode() not in dump_stored_bytes(aws_engine, "r")
    assert verify_run(store, "r").ok


@pytest.mark.parametrize("attribute", ["header", "hash", "zip"])
def test_damaged_pack_is_reported(store, attribute):
    item = store.journal.put({"lane": "r|", "seq": 3})
    store.journal.put(item | {attribute: item[attribute][:-8]})

    with pytest.raises(StoreError, match='record 3 of run "r" is damaged'):
        list(store.read("r", ""))
