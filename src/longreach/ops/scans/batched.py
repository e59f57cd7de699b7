"""The scans, for batches, with their arguments checked."""

from collections.abc import Mapping

from torch import Tensor

from longreach.errors import LongreachError
from longreach.ops.scans.delta import DeltaRule
from longreach.ops.scans.selective import SelectiveScan
from longreach.ops.scans.ssd import SSD
from longreach.state.step import Sequences

Axes = Mapping[str, tuple[Tensor | None, str]]


def ssd(
    x: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor, D: Tensor | None = None, *,
    dt_softplus: bool = False, initial_state: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """Mamba-2's scan: Sₜ = exp(Δₜ A) Sₜ₋₁ + Δₜ xₜ Bₜᵀ, yₜ = Sₜ Cₜ + D xₜ.

    x is (b, L, H, P); dt (b, L, H); A and D (H,); B and C (b, L, G, N), with consecutive heads
    sharing a group; the state (b, H, P, N). With `cu_seqlens`, b is 1 and the state has one entry
    for each packed sequence. Returns y in x's type and the final state in at least fp32, both
    differentiable in every tensor.
    """
    tokens = {"x": (x, "bLHP"), "dt": (dt, "bLH"), "B": (B, "bLGN"), "C": (C, "bLGN")}
    others = {"A": (A, "H"), "D": (D, "H"), "initial_state": (initial_state, "sHPN")}
    packed, sequences = _packed(tokens, others, cu_seqlens)
    if x.shape[2] % B.shape[2]:
        raise LongreachError(f"{x.shape[2]} heads do not split into {B.shape[2]} groups")
    y, state = SSD(A, D, dt_softplus).scan(packed, initial_state, sequences)
    return y.reshape(x.shape), state


def selective_scan(
    u: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor, D: Tensor | None = None, *,
    dt_softplus: bool = False, initial_state: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """Mamba-1's scan: Sₜ = exp(Δₜ A) ⊙ Sₜ₋₁ + (Δₜ ⊙ uₜ) Bₜᵀ, yₜ = Sₜ Cₜ + D ⊙ uₜ.

    u and dt are (b, L, D); A (D, N); D (D,); B and C (b, L, N); the state (b, D, N). Packing, types
    and gradients are as for `ssd`.
    """
    tokens = {"u": (u, "bLD"), "dt": (dt, "bLD"), "B": (B, "bLN"), "C": (C, "bLN")}
    others = {"A": (A, "DN"), "D": (D, "D"), "initial_state": (initial_state, "sDN")}
    packed, sequences = _packed(tokens, others, cu_seqlens)
    y, state = SelectiveScan(A, D, dt_softplus).scan(packed, initial_state, sequences)
    return y.reshape(u.shape), state


def gated_delta_rule(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, *,
    initial_state: Tensor | None = None, cu_seqlens: Tensor | None = None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """Gated DeltaNet's scan: Sₜ = exp(gₜ) (I − βₜ kₜ kₜᵀ) Sₜ₋₁ + βₜ kₜ vₜᵀ, oₜ = Sₜᵀ qₜ.

    q and k are (b, L, H, K), and are neither normalised nor scaled here; v is (b, L, H, V); the
    log-decay g ≤ 0 and beta are (b, L, H); the state (b, H, K, V). q and k may have fewer heads,
    each shared by consecutive heads of v. It is stable while β‖k‖² ≤ 2. o has v's type. Packing,
    the state's type and gradients are as for `ssd`.
    """
    tokens = {"q": (q, "bLGK"), "k": (k, "bLGK"), "v": (v, "bLHV")}
    tokens |= {"g": (g, "bLH"), "beta": (beta, "bLH")}
    packed, sequences = _packed(tokens, {"initial_state": (initial_state, "sHKV")}, cu_seqlens)
    if v.shape[2] % k.shape[2]:
        raise LongreachError(f"v's {v.shape[2]} heads cannot share the {k.shape[2]} of q and k")
    o, state = DeltaRule().scan(packed, initial_state, sequences)
    return o.reshape(v.shape), state


def _packed(
    tokens: Mapping[str, tuple[Tensor, str]], others: Axes, cu_seqlens: Tensor | None
) -> tuple[list[Tensor], Sequences]:
    """The checked `tokens` with their rows end to end. The axis s counts the sequences."""
    sizes, tensors = _sizes(tokens, {}), [tensor for tensor, _ in tokens.values()]
    sequences = Sequences.of_batch(sizes["b"], sizes["L"], cu_seqlens, tensors[0].device)
    _sizes({**tokens, **others}, {"s": sequences.count})
    return [tensor.flatten(0, 1) for tensor in tensors], sequences


def _sizes(tensors: Axes, sizes: dict[str, int]) -> dict[str, int]:
    """The size of each lettered axis, on which the tensors must agree, as on their device."""
    device = None
    for name, (tensor, axes) in tensors.items():
        if tensor is None:
            continue
        device = device or tensor.device
        if tensor.device != device or not tensor.is_floating_point():
            raise LongreachError(
                f"{name} must hold floats on {device}, and holds {tensor.dtype} on {tensor.device}"
            )
        found = dict(zip(axes, tensor.shape, strict=False))
        if tensor.ndim != len(axes) or any(sizes.get(a, n) != n for a, n in found.items()):
            expected = ", ".join(str(sizes.get(axis, axis)) for axis in axes)
            raise LongreachError(f"{name} must have shape ({expected}), got {tuple(tensor.shape)}")
        if any(n == 0 for axis, n in found.items() if axis != "L"):
            raise LongreachError(f"{name} has an empty axis: {tuple(tensor.shape)}")
        sizes |= found
    return sizes
