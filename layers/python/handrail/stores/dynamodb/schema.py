"""The layout of the DynamoDB tables, shared by the store and the CDK constructs."""

SHARDS = 4  # of each index; a shard takes 1,000 write units a second
DUE_SHARDS = 16  # every segment and branch writes to this index; one round of queries still reads it
# A lane that is woken after less idle time is active, and its entry in `by_due` moves once in this time.
ACTIVE_PERIOD_SECONDS = 300
# Above this size, an upload and its placeholder cost less than the write and read units.
INLINE_BYTES = 14 * 1024
# IAM lets steps write these attributes only. An answer needs one more, so no step can forge an approval.
JOURNAL_ATTRIBUTES = ("lane", "seq", "header", "hash", "salt", "data", "zip", "blob")
ANSWER_ATTRIBUTE = "answer"
# name: (partition key, sort key). All are sparse.
INDEXES = {
    "by_due": ("due_shard", "due"),
    "by_status": ("status_shard", "created"),
    "by_deadline": ("task_shard", "deadline"),
    "by_state": ("state_shard", "since"),
}
DOCUMENT_PREFIX = "#"  # no run id starts with it
