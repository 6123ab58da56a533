"""Maps each release of a workflow to its state machine and control function.

A deploy rewrites one SSM parameter per workflow. Before a run is pinned to a release, that parameter is
copied into the store, where it stays for as long as runs need it.
"""

from typing import NamedTuple

from botocore.exceptions import ClientError
from pydantic_core import from_json, to_json

from handrail import clock
from handrail.aws_clients import get_client, get_error_code, paginate
from handrail.errors import ConflictError, NotFoundError
from handrail.schedulers.aws.settings import Settings
from handrail.stores.base import Store

NAMESPACE = "releases"
OWNER_TAG = "handrail:owner"  # on state machines: the name of their stack's index table
_CACHE_TTL_SECONDS = 5.0


class Release(NamedTuple):
    id: str
    workflow: str
    plan: str
    machine: str  # the state machine on which runs start
    control: str  # a function version
    standard_machine: str | None = None  # for what `machine` cannot run, if that is Express
    turn_functions: dict[str, str] | None = None  # the versions of `Machine.turn_functions`, by key


_current: dict[tuple[str, str], tuple[float, Release]] = {}
_retained: dict[tuple[str, str, str], Release] = {}
_all_retained: set[tuple[str, str | None]] = set()


def format_release_label(release_id: str, owner: str) -> str:
    """Return the description suffix that identifies a function or machine after it leaves the stack."""
    return f"Handrail release {release_id} of {owner}"


def clear_release_cache() -> None:
    _current.clear()


class Releases:
    def __init__(self, settings: Settings, store: Store) -> None:
        self.settings, self.store = settings, store

    def get_current(self, workflow: str) -> Release:
        key = (self.settings.index_table, workflow)
        if key not in _current or not 0 <= clock.now() - _current[key][0] < _CACHE_TTL_SECONDS:
            try:
                response = get_client("ssm").get_parameter(Name=f"{self.settings.parameters}/{workflow}")
            except ClientError as error:
                if get_error_code(error) in ("ParameterNotFound", "ValidationException"):
                    raise NotFoundError(f'the stack has no workflow "{workflow}"') from None
                if get_error_code(error) != "ThrottlingException" or key not in _current:
                    raise
                # SSM allows an account 40 reads a second, and the cached release is rarely stale.
                _current[key] = clock.now(), _current[key][1]
            else:
                _current[key] = clock.now(), Release(**from_json(response["Parameter"]["Value"]))
        return _current[key][1]

    def retain(self, release: Release) -> None:
        key = (self.settings.index_table, release.id, release.workflow)
        if _retained.get(key) != release:
            self.store.update_document(
                NAMESPACE, f"{release.id}/{release.workflow}", lambda _: to_json(release._asdict())
            )
            _retained[key] = release

    def list_published(self) -> list[tuple[Release, float]]:
        """Return each workflow's current release, with its publication time."""
        parameters = paginate("ssm", "get_parameters_by_path", "Parameters", Path=self.settings.parameters)
        return [
            (Release(**from_json(parameter["Value"])), parameter["LastModifiedDate"].timestamp())
            for parameter in parameters
        ]

    def retain_published(self) -> None:
        """Retain every current release: a run started directly from Step Functions cannot retain its own."""
        key = (self.settings.index_table, self.settings.release)
        if key not in _all_retained:
            releases = [release for release, _ in self.list_published()]
            for release in releases:
                self.retain(release)
            if {release.id for release in releases} == {self.settings.release}:  # else, a deploy is under way
                _all_retained.add(key)

    def get(self, release_id: str, workflow: str) -> Release:
        key = (self.settings.index_table, release_id, workflow)
        if release := _retained.get(key) or self.find(release_id, workflow):
            return release
        raise ConflictError(f'release {release_id} of "{workflow}" is no longer kept; use resume --upgrade')

    def find(self, release_id: str, workflow: str) -> Release | None:
        """Look up a release without the cache, since that of a finished run may be pruned at any time."""
        if document := self.store.get_document(NAMESPACE, f"{release_id}/{workflow}"):
            release = Release(**from_json(document.data))
            _retained[self.settings.index_table, release_id, workflow] = release
            return release
        current = self.get_current(workflow)  # the sweeper has yet to retain it
        return current if current.id == release_id else None
