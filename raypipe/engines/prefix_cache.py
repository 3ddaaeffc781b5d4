"""Which cache slot holds which token: a trie of prefixes, with least-recently-used eviction."""

from collections import OrderedDict

_ROOT = -1


class PrefixCache:
    """A slot stands for a token and all that precedes it, so equal prefixes share their slots.

    A sequence's slots stay put from `extend` until `release`, and afterwards until room is needed.
    """

    def __init__(self, capacity: int) -> None:
        self._slot_of: dict[tuple[int, int], int] = {}  # (parent's slot, token) -> slot
        self._key_of = [(_ROOT, 0)] * capacity
        self._holders = [0] * capacity  # its children, and the sequences that end at it
        self._free = list(reversed(range(capacity)))
        self._unheld: OrderedDict[int, None] = OrderedDict()

    def extend(self, slots: list[int], tokens: list[int], budget: int) -> int:
        """Grow `slots` towards covering `tokens`, taking at most `budget` new slots.

        Returns how many were new. They are the last of `slots`, and the caller must fill them.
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
        self._hold(tip)
        self._let_go(old_tip)
        return new

    def release(self, slots: list[int]) -> None:
        self._let_go(slots[-1] if slots else _ROOT)

    def _add(self, parent: int, token: int) -> int:
        self._hold(parent)
        slot = self._free.pop() if self._free else self._evict()
        self._slot_of[parent, token] = slot
        self._key_of[slot] = (parent, token)
        return slot

    def _evict(self) -> int:
        slot, _ = self._unheld.popitem(last=False)
        parent, _ = key = self._key_of[slot]
        del self._slot_of[key]
        self._let_go(parent)
        if parent in self._unheld:
            self._unheld.move_to_end(parent, last=False)  # It is as old as the branch that it led to.
        return slot

    def _hold(self, slot: int) -> None:
        if slot != _ROOT:
            self._holders[slot] += 1
            self._unheld.pop(slot, None)

    def _let_go(self, slot: int) -> None:
        if slot != _ROOT:
            self._holders[slot] -= 1
            if self._holders[slot] == 0:
                self._unheld[slot] = None
