"""A small configurable swarm."""

import threading
import time
from collections import Counter

from pydantic import BaseModel

from handrail import Gathered, Swarm, Workflow


class Job(BaseModel):
    region: str
    size: int = 1


class Count(BaseModel):
    region: str
    total: int


def split(regions: list[str]) -> list[Job]:
    return [Job(region=region, size=size) for size, region in enumerate(regions, 1)]


def merge(gathered: Gathered[Count]) -> Gathered[Count]:
    return gathered


class Counting:
    """The swarm's work. Regions in `broken` raise, and those in `hung` block until `release` is set."""

    def __init__(self, broken=(), hung=(), seconds=0):
        self.broken, self.hung, self.seconds = set(broken), set(hung), seconds
        self.calls, self.release, self.hanging = Counter(), threading.Event(), threading.Event()
        self.concurrency = self.max_concurrency = 0
        self._lock = threading.Lock()

    def __call__(self, job: Job) -> Count:
        with self._lock:
            self.calls[job.region] += 1
            self.concurrency += 1
            self.max_concurrency = max(self.max_concurrency, self.concurrency)
        try:
            time.sleep(self.seconds)
            if job.region in self.hung:
                self.hanging.set()
                self.release.wait(30)
            if job.region in self.broken:
                raise ConnectionError(f"{job.region} is down")
            return Count(region=job.region, total=job.size)
        finally:
            with self._lock:
                self.concurrency -= 1


def build_census_workflow(work, **options):
    return Workflow("census", Swarm(split, work, merge, partition="region", **options))


def get_missing_reasons(run):
    return {missing.partition: missing.reason for missing in run.output.missing}


def list_record_kinds(engine, run_id, lane=None):
    return [record.kind for record in engine.journal(run_id) if lane in (None, record.lane)]
