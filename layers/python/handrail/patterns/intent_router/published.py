"""Versions of an intent router's examples: the deployed examples, plus labelled texts published over them.

A version lists ids and labels. Each text is a document of its own, so that erasing its run can delete it.
"""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from hashlib import sha256

from handrail.errors import DefinitionError, Problem, StoreError
from handrail.patterns.intent_router import published_texts
from handrail.patterns.intent_router.examples import Example
from handrail.patterns.intent_router.tiers import Tiers
from handrail.runtime.published_versions import CONTENT, LiveVersions, fetch_content, store_content
from handrail.stores.base import Store


@dataclass(frozen=True, eq=False)
class ExampleSet:
    """One version of the examples. `additions` has the published examples by the id of their queued text."""

    sha256: str
    deployed_arms: Sequence[Tiers]
    additions: Mapping[str, Example] = field(default_factory=dict)
    erasure_count: int = 0  # of the store when the texts were read

    @cached_property
    def arms(self) -> Sequence[Tiers]:
        """The router's tiers and those of its `with_canary`, each with the additions."""
        additions = list(self.additions.values())
        return (
            [arm.add_examples(additions) for arm in self.deployed_arms] if additions else self.deployed_arms
        )


class LiveExampleSets(LiveVersions[ExampleSet]):
    noun = "set of examples"

    def __init__(self, name: str, labels: Sequence[str], arms: Sequence[Tiers], refresh: float) -> None:
        super().__init__(refresh)
        self._name, self._labels, self._arms = name, labels, arms

    def load_deployed(self) -> ExampleSet:
        return self._deployed

    def build_version(self, additions: Mapping[str, Example]) -> ExampleSet:
        """Return the version that has `additions` on top of the deployed examples."""
        if not additions:
            return self._deployed
        digest = sha256(self._serialize(additions)).hexdigest()
        return ExampleSet(digest, self._arms, dict(sorted(additions.items())))

    def fetch_version(self, store: Store, digest: str) -> ExampleSet:
        try:
            labels_by_id = json.loads(fetch_content(store, digest))["labels"]
        except (ValueError, KeyError) as error:
            raise StoreError(f"the published examples {digest[:12]} are damaged: {error}") from None
        if not labels_by_id:
            message = "they were deployed with other code, and only a deploy restores them"
            raise DefinitionError([Problem(f"examples {digest[:12]}", message)])
        erasure_count = published_texts.count_erasures(store)
        texts = published_texts.load_texts(store, self._name)
        additions = {id: Example(texts[id], label) for id, label in labels_by_id.items() if id in texts}
        return ExampleSet(digest, self._arms, additions, erasure_count)

    def store_version(self, store: Store, version: ExampleSet) -> None:
        if not store.get_document(CONTENT, version.sha256):
            store_content(store, version.sha256, self._serialize(version.additions))

    def ensure_compatible(self, version: ExampleSet) -> ExampleSet:
        if unknown := {example.label for example in version.additions.values()} - set(self._labels):
            raise DefinitionError(
                Problem(f"examples {version.sha256[:12]}", f'the label "{label}" has no route')
                for label in sorted(unknown)
            )
        return version

    def is_current(self, store: Store, version: ExampleSet) -> bool:
        return not version.additions or version.erasure_count == published_texts.count_erasures(store)

    @cached_property
    def _deployed(self) -> ExampleSet:
        return ExampleSet(sha256(json.dumps(sorted(self._arms[0].examples)).encode()).hexdigest(), self._arms)

    @staticmethod
    def _serialize(additions: Mapping[str, Example]) -> bytes:
        labels_by_id = {id: example.label for id, example in additions.items()}
        return json.dumps({"labels": labels_by_id}, sort_keys=True).encode()
