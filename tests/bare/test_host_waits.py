"""The host must not wait for a GPU more often than it has to.

The meta device stands in for a GPU. It holds no values, so any operation whose result or shape needs one
raises, and those are the operations for which a host waits.
"""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from raypipe.engines.sampling import restrict, sample
from raypipe.learning.head import Head


class Copies(TorchDispatchMode):
    """Records the blocking copies between the host and the meta device, and answers a read with zeros."""

    def __init__(self):
        super().__init__()
        self.blocking = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if func is torch.ops.aten._to_copy.default and kwargs.get("device", args[0].device) != args[0].device:
            if args[0].is_meta:
                self.blocking.append("read")
                return torch.zeros(args[0].shape, dtype=args[0].dtype)
            if not kwargs.get("non_blocking"):
                self.blocking.append("write")
        return func(*args, **kwargs)


@pytest.mark.parametrize("temperatures", [[0.0, 0.0], [0.0, 0.7], [1.0, 0.7]])
def test_sampling_waits_only_to_read_its_result(temperatures):
    logits = torch.empty(2, 1000, device="meta")
    with Copies() as copies:
        sample(restrict(logits, [(), (3, 4)]), temperatures, [0.1, 0.9])
    assert copies.blocking == ["read"]


def test_the_output_layer_never_waits_in_either_pass():
    head = Head(torch.nn.Linear(8, 50, device="meta"))
    states = torch.empty(7, 8, device="meta", requires_grad=True)
    rows, labels = torch.tensor([6, 0, 1, 2, 3, 4, 5, 0]), torch.zeros(8, dtype=torch.long, device="meta")
    with Copies() as copies:
        sum(head(states, rows, labels, 0.7, size=3)).sum().backward()
    assert copies.blocking == []
    assert states.grad.shape == states.shape
