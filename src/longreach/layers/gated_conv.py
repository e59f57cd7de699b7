"""LFM2's gated short convolution, which has no activation.

(B, C, x) = W_in u                  each (T, inner)
out = W_out (C ⊙ conv(B ⊙ x))       its memory is conv(B ⊙ x)
"""

from torch import Tensor, nn

from longreach.layers.base import implements
from longreach.layers.context import Context
from longreach.layers.recurrent import RecurrentMixer, ShortConvolution
from longreach.spec.gated_conv import GatedConvolution
from longreach.spec.layer import Site


class GatedScan(nn.Module):
    def __init__(self, spec: GatedConvolution) -> None:
        super().__init__()
        self.conv = ShortConvolution(spec.inner, spec.conv, bias=spec.bias, activation=None)

    def forward(self, projected: Tensor, context: Context) -> tuple[Tensor, Tensor]:
        B, C, x = projected.chunk(3, dim=-1)
        memory = self.conv(B * x, context)
        return C * memory, memory


@implements(GatedConvolution)
class GatedConvolutionMixer(RecurrentMixer):
    def __init__(self, spec: GatedConvolution, site: Site) -> None:
        super().__init__(spec, site, lambda: GatedScan(spec), spec.bias)
