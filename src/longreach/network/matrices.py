"""The separate matrices that lie one below the other in a projection, for Muon.

One product computes a layer's q, k and v, but each is a map of its own. Orthogonalised together,
the one with the largest gradient would take most of the update.
"""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from longreach.layers.attention import AttentionLayer
from longreach.layers.experts import ProductKeyExperts, Routed
from longreach.layers.gated_deltanet import GatedDeltaNetMixer
from longreach.layers.mamba import MambaMixer, MambaScan
from longreach.layers.mamba2 import Mamba2Mixer
from longreach.layers.mlp import FeedForward
from longreach.layers.rotary_ssd import RotarySSDMixer
from longreach.network.mup import parameter_roles


def matrix_rows(blocks: nn.Module) -> dict[Tensor, list[int]]:
    """Each hidden weight that is made of linear maps, with the rows of each of them."""
    roles = parameter_roles(blocks)
    found = {w: [len(w)] for w, role in roles.items() if role == "hidden" and w.ndim == 2}
    for module in blocks.modules():
        for name, pattern in _patterns(module).items():
            weight = module.get_parameter(f"{name}.weight")
            if found.pop(weight, None) and pattern:
                found[weight] = [rows for rows in pattern if rows] * (len(weight) // sum(pattern))
    return found


def _patterns(layer: Any) -> dict[str, Sequence[int]]:
    """Rows that repeat for each direction, expert or half of a gate. A table has none."""
    match layer:
        case AttentionLayer():
            queries, *keys_and_values = layer.widths
            parts = 1 + layer.output_gate
            return {"in_proj": [queries // parts] * parts + keys_and_values}
        case FeedForward():
            return {"in_proj": [layer.hidden]}
        case MambaMixer():
            return {"in_proj": [layer.scans[0].x_proj.in_features]}
        case MambaScan():
            return {"x_proj": layer.sizes}
        case Mamba2Mixer():
            gate, _, heads = layer.scans[0].projected_sizes
            return {"in_proj": [gate, *layer.scans[0].conv_sizes, heads]}
        case GatedDeltaNetMixer():
            return {"in_proj": layer.scans[0].conv_sizes + layer.scans[0].projected_sizes[1:]}
        case RotarySSDMixer():
            (convolved, *others), values = layer.scans[0].sizes, layer.scans[0].scan_width
            return {"in_proj": [values, *[(convolved - values) // 2] * 2, *others]}
        case Routed():
            hidden, width = layer.out_proj.in_features, layer.in_proj.in_features
            return {"in_proj": [hidden], "out_proj": [width]}
        case ProductKeyExperts():
            return {"down": [], "up": []} | ({"keys": []} if layer.keys else {})
    return {}
