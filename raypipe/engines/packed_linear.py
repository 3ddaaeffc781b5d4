"""Linear layers whose weights are kept in oneDNN's own layout.

torch otherwise rearranges each bf16 weight at every call, which for a few tokens doubles its time.
"""

import torch
from torch import Tensor, nn

_USUAL_TOKENS = 16


class PackedLinear:
    def __init__(self, linear: nn.Linear) -> None:
        self.weight, self._bias = linear.weight, linear.bias
        self.refresh()

    def refresh(self) -> None:
        """After each change to `weight`."""
        self._packed = torch.ops.mkldnn._reorder_linear_weight(self.weight, _USUAL_TOKENS)

    def __call__(self, states: Tensor) -> Tensor:
        return torch.ops.mkldnn._linear_pointwise.default(states, self._packed, self._bias, "none", [], "")


def pack_linears(model: nn.Module) -> list[PackedLinear]:
    """In place, where it helps: in bf16, on a CPU that has the instructions."""
    packed = []
    for module in model.modules() if torch.cpu._is_avx512_bf16_supported() else ():
        if type(module) is nn.Linear and module.weight.is_cpu and module.weight.dtype == torch.bfloat16:
            packed.append(PackedLinear(module))
            vars(module)["forward"] = packed[-1]
    return packed
