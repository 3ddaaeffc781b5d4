from hypothesis import given
from hypothesis import strategies as st

from raypipe.engines.prefix_cache import PrefixCache


def put(cache, tokens):
    slots = []
    new = cache.extend(slots, tokens, budget=99)
    cache.release(slots)
    return new


@given(
    st.lists(st.tuples(st.lists(st.integers(0, 2), min_size=1, max_size=6), st.integers(1, 6)), max_size=40)
)
def test_a_held_slot_always_holds_its_own_prefix(requests):
    cache, contents, held = PrefixCache(18), {}, []
    for tokens, budget in requests:
        if len(held) == 3:
            cache.release(held.pop(len(tokens) % 3)[1])
        slots = []
        held.append((tokens, slots))
        while len(slots) < len(tokens):
            new = cache.extend(slots, tokens, budget)
            assert new <= budget
            contents |= {slots[end]: tokens[: end + 1] for end in range(len(slots) - new, len(slots))}
        for tokens, slots in held:
            assert [contents[slot] for slot in slots] == [tokens[: end + 1] for end in range(len(tokens))]


def test_the_least_recently_used_branch_goes_first():
    cache = PrefixCache(7)
    assert [put(cache, tokens) for tokens in ([0, 1, 1, 1], [0, 2, 2, 2], [0, 1, 1, 1])] == [4, 3, 0]
    assert [put(cache, tokens) for tokens in ([0, 3, 3, 3], [0, 1, 1, 1], [0, 2, 2, 2])] == [3, 0, 3]
