from collections import deque

from hypothesis import given
from hypothesis import strategies as st

from raypipe.engines.admission import SeparateReservations, SharedReservations
from raypipe.engines.prefix_cache import PrefixCache

PROMPTS = st.lists(st.integers(0, 1), min_size=1, max_size=8).map(tuple)
REQUESTS = st.lists(st.tuples(PROMPTS, st.integers(1, 4)), min_size=4, max_size=30)


def worst_case(requests):
    prefixes = {prompt[:end] for prompt, _ in requests for end in range(1, len(prompt) + 1)}
    return len(prefixes) + sum(max_tokens for _, max_tokens in requests)


@given(REQUESTS, st.integers(12, 40), st.integers(1, 9), st.randoms(use_true_random=True))
def test_requests_run_exactly_when_they_fit_and_all_end_with_their_own_slots(requests, capacity, budget, rng):
    """Drives a real cache as the engine does, with early ends and with updates that empty the cache."""
    reserved, cache, contents = SharedReservations(capacity), PrefixCache(capacity), {}
    waiting, running = deque(requests), []
    for _ in range(100 * len(requests)):
        while waiting:
            fits = worst_case([waiting[0], *(request for request, _, _ in running)]) <= capacity
            assert reserved.add(*waiting[0]) == fits
            if not fits:
                break
            running.append((waiting[0], list(waiting.popleft()[0]), []))
        if rng.random() < 0.05:
            cache, running = PrefixCache(capacity), [(request, tokens, []) for request, tokens, _ in running]
        left = budget
        for _, tokens, slots in running:
            left -= (new := cache.extend(slots, tokens, left))
            contents |= {slots[end]: tokens[: end + 1] for end in range(len(slots) - new, len(slots))}
        for _, tokens, slots in running:
            assert [contents[slot] for slot in slots] == [tokens[: end + 1] for end in range(len(slots))]
            if len(slots) == len(tokens):
                tokens.append(rng.randint(0, 3))
        for index, ((prompt, max_tokens), tokens, slots) in reversed(list(enumerate(running))):
            if len(tokens) == len(prompt) + max_tokens or rng.random() < 0.05:
                cache.release(slots)
                reserved.remove(prompt, max_tokens)
                del running[index]
    assert not waiting and not running
    assert max(contents) < capacity


def test_without_sharing_each_sequence_counts_whole_with_its_state():
    reserved = SeparateReservations(20, extra=2)
    assert [reserved.add((1, 2, 3), tokens) for tokens in (5, 6, 5)] == [True, False, True]
    reserved.remove((1, 2, 3), 5)
    assert reserved.add((1,), 7)


def test_a_batch_counts_as_padded_to_its_longest_and_has_a_limit_of_rows():
    reserved = SeparateReservations(20, max_batch=3)
    assert [reserved.add((1,), tokens) for tokens in (1, 10, 5, 1, 1)] == [True, False, True, True, False]


def test_a_lone_request_runs_even_if_its_state_overfills_the_cache():
    assert SeparateReservations(10, extra=50).add((1,), 1)
