"""Resolves the `at` argument of `send` to the lanes and WaitFor nodes that it names."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from enum import Enum
from functools import cached_property, lru_cache

from handrail.journal.info import EventInfo
from handrail.journal.records import ENDED
from handrail.runtime import events, lifecycle, waits
from handrail.runtime.fan_out.joins import UNASSIGNED, Join
from handrail.runtime.lane import Lane
from handrail.runtime.plan import Fork, Node, Plan


class Address:
    """What `at` names in one snapshot of a run.

    A branch alias (see `Fork.get_aliases`) takes precedence over a path, because lane names are lossy:
    the alias of one branch can equal the key of another, or the name of a node.
    """

    def __init__(self, plan: Plan, root: Lane, at: object) -> None:
        self.plan, self.root = plan, root
        self.at = None if at is None else str(at.value if isinstance(at, Enum) else at)
        self.alias_hash = events.hash_alias(root.run_id, self.at or "")

    def matches(self, lane_name: str, path: str) -> bool:
        """Return whether the node at `path` in the lane `lane_name` is addressed."""
        if self._aliased_lanes:
            return any(f"{lane_name}/".startswith(f"{name}/") for name in self._aliased_lanes)
        if path in self._alias_only_paths:
            return False
        return events.matches_address(self.at, events.format_address(lane_name, path))

    def includes_lane(self, lane_name: str) -> bool:
        """Return whether any wait of the lane `lane_name`, or of a lane below it, could be addressed."""
        return not self.at or any(self.matches(lane_name, path) for path in self._wait_paths)

    def load_lanes(self) -> list[Lane]:
        """Return the root, followed by the unfinished child lanes that are addressed."""
        root = self.root
        if not root.cursor.has_open_fork:
            return [root]
        return [root, *lifecycle.iter_open_lanes(root.store, root.run_id, predicate=self.includes_lane)]

    def find_listeners(self, lanes: list[Lane], event: str) -> tuple[list[events.EventWait], EventInfo]:
        """Return the addressed listeners for `event` that the run can still reach, nearest first.

        The second result holds the header fields by which those listeners recognize the stored event.
        """
        if not self.at or lanes[0].cursor.state in ENDED:
            return list_reachable_listeners(self.plan, lanes, event), EventInfo()
        fields = EventInfo(alias_hash=self.alias_hash) if self._aliased_lanes else EventInfo(address=self.at)
        starts = [(lane.name, path) for lane in lanes for path in _list_next_paths(self.plan, lane)]
        if listeners := self._filter_listeners(starts, event) or self._filter_listeners(
            self._iterate_unlisted_branches({lane.name for lane in lanes}), event
        ):
            return listeners, fields
        # The branches of a fork that is still ahead are unknown, so any alias may turn out to be one of them.
        forks = self._list_forks_ahead()
        if named := [fork for fork in forks if self.at.startswith((f"{fork.path}:", f"{fork.path}@"))]:
            forks, fields = named, EventInfo(address=self.at)
        else:
            fields = EventInfo(alias_hash=self.alias_hash)
        entries = [entry for fork in forks for entry in fork.entries.values()]
        return _find_listeners_from(self.plan, entries, event), fields

    @cached_property
    def _wait_paths(self) -> list[str]:
        nodes = self.plan.nodes.values()
        return [node.path for node in nodes if isinstance(node, waits.DecisionWait | events.EventWait)]

    @cached_property
    def _alias_only_paths(self) -> set[str]:
        """The listeners for which `at` is an alias, although it is also a name that all branches share."""
        paths = set[str]()
        if not self.at or "/" in self.at:
            return paths
        for fork in self.plan.nodes.values():
            if isinstance(fork, Fork) and fork.get_aliases:
                outer_depth = max(fork.path.count("/") - 1, 0)  # of the path around the fork's pattern
                paths.update(
                    listener.path
                    for listener in _list_own_listeners(self.plan, fork)
                    if self.at in (fork.path.split("/")[-1], *listener.path.split("/")[outer_depth:])
                )
        return paths

    @cached_property
    def _ancestor_lanes(self) -> list[Lane]:
        """The root, and every unfinished child lane if the root's fork has forks nested in it."""
        root = self.root
        if root.cursor.has_open_fork:
            entries = Join(self.plan, root).node.entries.values()
            if any(isinstance(node, Fork) for node in waits.find_reachable_nodes(self.plan, entries)):
                return [root, *lifecycle.iter_open_lanes(root.store, root.run_id)]
        return [root]

    @cached_property
    def _joins(self) -> list[Join]:
        return [Join(self.plan, lane) for lane in self._ancestor_lanes if lane.cursor.has_open_fork]

    @cached_property
    def _aliased_lanes(self) -> list[str]:
        joins = self._joins if self.at else ()
        return [name for join in joins for name in _index_aliases(join).get(self.alias_hash, ())]

    def _filter_listeners(
        self, starts: Iterable[tuple[str, str | None]], event: str
    ) -> list[events.EventWait]:
        lane_names = defaultdict(list)
        for lane_name, path in starts:
            lane_names[path].append(lane_name)
        return [
            listener
            for path, names in lane_names.items()
            for listener in _find_listeners_from(self.plan, [path], event)
            if any(self.matches(name, listener.path) for name in names)
        ]

    def _iterate_unlisted_branches(self, listed: set[str]) -> Iterator[tuple[str, str | None]]:
        """Yield the name and entry node of each addressed, unfinished branch that `listed` lacks."""
        for join in self._joins:
            for index, child in enumerate(join.children):
                name = join.get_lane_name(index)
                if child.entry != UNASSIGNED and name not in listed and self.includes_lane(name):
                    lane = join.find_lane(index)
                    if not lane or lane.cursor.state not in ENDED:
                        yield name, join.node.entries[child.entry]

    def _list_forks_ahead(self) -> list[Fork]:
        starts = [path for lane in self._ancestor_lanes for path in _list_next_paths(self.plan, lane)]
        return [
            node
            for node in waits.find_reachable_nodes(self.plan, starts)
            if isinstance(node, Fork) and node.get_aliases
        ]


def list_reachable_listeners(plan: Plan, lanes: list[Lane], event: str) -> list[events.EventWait]:
    """Return the listeners for `event` that any of `lanes` can still reach. `lanes[0]` is the root."""
    if lanes[0].cursor.state in ENDED:
        return []
    return _find_listeners_from(
        plan, [path for lane in lanes for path in _list_next_paths(plan, lane)], event
    )


def _find_listeners_from(plan: Plan, starts: Iterable[str | None], event: str) -> list[events.EventWait]:
    nodes = waits.find_reachable_nodes(plan, starts)
    return [node for node in nodes if isinstance(node, events.EventWait) and node.name == event]


def _list_own_listeners(plan: Plan, fork: Fork) -> list[events.EventWait]:
    """Return the listeners in the branches of `fork`, without those in the branches of a nested fork."""
    nodes = waits.find_reachable_nodes(plan, fork.entries.values())
    nested_entries = [entry for node in nodes if isinstance(node, Fork) for entry in node.entries.values()]
    nested = set(waits.find_reachable_nodes(plan, nested_entries))
    return [node for node in nodes if isinstance(node, events.EventWait) and node not in nested]


def _list_next_paths(plan: Plan, lane: Lane) -> list[str | None]:
    """Return where `lane` goes next. That includes its fork's entries until every branch has started."""
    if not lane.cursor.has_open_fork:
        return [lane.cursor.node]
    join = Join(plan, lane)
    rows = lane.store.list_lanes_by_prefix(lane.run_id, join.group)
    started_count = sum("/" not in row.lane.removeprefix(join.group) for row in rows)
    edges = Node.list_edges(join.node) if started_count >= join.size else join.node.list_edges()
    return [target for _, target in edges]


def _index_aliases(join: Join) -> dict[str, list[str]]:
    """Return the lane names of the join's branches by alias hash."""
    if not (get_aliases := join.node.get_aliases):
        return {}
    cached = _get_alias_cache(join.lane.get_record(join.wait.payload_seq).hash, join.node)
    if not cached:
        index = defaultdict(list)
        for child in join.children:
            for alias in get_aliases(child.key, child.input):
                index[events.hash_alias(join.lane.run_id, alias)].append(join.group + child.key)
        cached.append(index)
    return cached[0]


@lru_cache(maxsize=16)
def _get_alias_cache(fork_record_hash: bytes, fork: Fork) -> list[dict[str, list[str]]]:
    """Return a cell for one fork's alias index, so that each send need not parse every branch's input."""
    return []
