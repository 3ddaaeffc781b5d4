"""Splits named tensors into buckets in host memory, the units in which weights are sent and stored."""

from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

BUCKET_BYTES = 64 << 20


def in_buckets(
    tensors: Iterable[tuple[str, Tensor]], limit: int = BUCKET_BYTES
) -> Iterator[dict[str, Tensor]]:
    """Yield the tensors on the CPU, in buckets of at most `limit` bytes. A larger tensor gets its own."""
    bucket: dict[str, Tensor] = {}
    size = 0
    for name, tensor in tensors:
        if bucket and size + tensor.nbytes > limit:
            yield bucket
            bucket, size = {}, 0
        bucket[name] = tensor.cpu().contiguous()
        size += tensor.nbytes
    if bucket:
        yield bucket


@torch.no_grad()
def snapshot(tensors: Iterable[tuple[str, Tensor]], rank: int = 0, ranks: int = 1) -> list[dict[str, Tensor]]:
    """Copy one rank's share of the tensors into buckets, which stay as they are while training goes on.

    Every rank must be given the same tensors, in the same order. The shares have about the same size.
    """
    sizes, copies = [0] * ranks, []
    for name, tensor in tensors:
        owner = sizes.index(min(sizes))
        sizes[owner] += tensor.nbytes
        if owner == rank:
            # torch keeps freed pinned memory, so only the first snapshot waits for it to be allocated.
            copy = torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=tensor.is_cuda)
            copies.append((name, copy.copy_(tensor, non_blocking=True)))
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return list(in_buckets(copies))
