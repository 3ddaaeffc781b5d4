import pytest
import torch

from raypipe.learning.head import Head
from raypipe.models.architectures import LogitTransform


@pytest.mark.parametrize(("scale", "cap"), [(1, None), (3, None), (0.5, 0.8)])
@pytest.mark.parametrize("used", [(0,), (1,), (0, 1)])
def test_its_gradients_are_those_of_whole_logits(used, scale, cap):
    torch.manual_seed(0)
    linear, states = torch.nn.Linear(8, 50), torch.randn(7, 8, requires_grad=True)
    rows, labels = torch.tensor([0, 6, 0, 4, 2, 3, 1, 5, 0, 6]), torch.tensor([3, 3, 4, 5, 6, 7, 8, 9, 1, 0])
    logits = scale * linear(states)[rows]
    whole = torch.distributions.Categorical(logits=(cap * (logits / cap).tanh() if cap else logits) / 0.7)
    sides = (
        Head(linear, LogitTransform(scale, cap))(states, rows, labels, 0.7, size=3),
        (whole.log_prob(labels), whole.entropy()),
    )
    torch.testing.assert_close(*sides)
    weights = torch.randn(2, 10)
    losses = [sum(side[n] @ weights[n] for n in used) for side in sides]
    torch.testing.assert_close(
        *(torch.autograd.grad(loss, [states, *linear.parameters()]) for loss in losses)
    )
