"""`@workflow`: an async function whose calls are recorded, and which is replayed to continue a run."""
