"""The KV cache's slot allocator: a trie of prefixes, with least-recently-used eviction."""

from collections import OrderedDict

_ROOT = -1


class PrefixCache:
    """A map from token prefixes to cache slots.

    A slot stands for a token and all that precedes it, so equal prefixes share their slots. A sequence's
    slots are pinned from `extend` until `release`, and then stay cached until they are evicted.
    """

    def __init__(self, capacity: int) -> None:
        self._slot_of: dict[tuple[int, int], int] = {}  # (parent's slot, token) -> slot
        self._capacity = capacity
        # These grow with use, so that emptying a cache of millions of slots is quick.
        self._key_of: list[tuple[int, int]] = []
        self._ref_counts: list[int] = []  # a slot's children, plus the sequences that end at it
        self._evictable: OrderedDict[int, None] = OrderedDict()

    def extend(self, slots: list[int], tokens: list[int], budget: int) -> int:
        """Append slots to `slots` until it covers `tokens`, allocating at most `budget` new ones.

        Return the number of new slots. They are at the end of `slots`, and the caller must fill them.
        """
        old_tip = tip = slots[-1] if slots else _ROOT
        new = 0
        for token in tokens[len(slots) :]:
            slot = self._slot_of.get((tip, token))
            if slot is None:
                if new == budget:
                    break
                slot = self._add(tip, token)
                new += 1
            slots.append(slot)
            tip = slot
        self._incref(tip)
        self._decref(old_tip)
        return new

    def release(self, slots: list[int]) -> None:
        """Unpin a sequence's slots, so that they can be evicted."""
        self._decref(slots[-1] if slots else _ROOT)

    def _add(self, parent: int, token: int) -> int:
        self._incref(parent)
        key, slot = (parent, token), len(self._key_of)
        if slot < self._capacity:
            self._key_of.append(key)
            self._ref_counts.append(0)
        else:
            slot = self._evict()
            self._key_of[slot] = key
        self._slot_of[key] = slot
        return slot

    def _evict(self) -> int:
        slot, _ = self._evictable.popitem(last=False)
        parent, _ = key = self._key_of[slot]
        del self._slot_of[key]
        self._decref(parent)
        if parent in self._evictable:
            self._evictable.move_to_end(parent, last=False)  # The parent is as old as its evicted child.
        return slot

    def _incref(self, slot: int) -> None:
        if slot != _ROOT:
            self._ref_counts[slot] += 1
            self._evictable.pop(slot, None)

    def _decref(self, slot: int) -> None:
        if slot != _ROOT:
            self._ref_counts[slot] -= 1
            if self._ref_counts[slot] == 0:
                self._evictable[slot] = None
