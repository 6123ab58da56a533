"""The positions of one fork's branches, by index and in the grouped form that a cursor holds."""

from collections.abc import Iterable

from handrail.engines.streaming.cursor import COMPLETED, UNREAD, LanePosition


class BranchPositions:
    def __init__(self, group_checksum: int = 0, encoded: Iterable[tuple[LanePosition, str]] = ()) -> None:
        self.group_checksum = group_checksum
        self._bitmaps = {position: int(bitmap, 16) for position, bitmap in encoded}
        self._by_index = {
            index: position
            for position, bitmap in self._bitmaps.items()
            for index, bit in enumerate(reversed(f"{bitmap:b}"))
            if bit == "1"
        }

    @property
    def distinct_count(self) -> int:
        return len(self._bitmaps)

    def get(self, index: int) -> LanePosition:
        return self._by_index.get(index, UNREAD)

    def list_incomplete(self) -> list[int]:
        return sorted(index for index, position in self._by_index.items() if position != COMPLETED)

    def move(self, index: int, position: LanePosition) -> None:
        if position == (previous := self.get(index)):
            return
        if remaining := self._bitmaps.pop(previous, 0) & ~(1 << index):
            self._bitmaps[previous] = remaining
        self._by_index[index] = position
        self._bitmaps[position] = self._bitmaps.get(position, 0) | 1 << index

    def encode(self) -> tuple[tuple[LanePosition, str], ...]:
        return tuple((position, f"{bitmap:x}") for position, bitmap in self._bitmaps.items())
