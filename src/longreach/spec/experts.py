"""Specs of the expert layers: single neurons found by product keys, and routed MLPs."""

from math import isqrt
from typing import Literal

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt

from longreach.spec.layer import FeedForwardSpec, Site
from longreach.spec.mlp import MLP, Activation
from longreach.spec.schema import MisplacedError


class ExpertsSpec(FeedForwardSpec):
    """Each token picks `top_k` of `experts`. `balance` weighs the loss on an uneven load."""

    experts: PositiveInt
    top_k: PositiveInt
    balance: NonNegativeFloat = 0.0

    def check(self, site: Site) -> None:
        if self.top_k > self.experts:
            raise MisplacedError(["top_k"], f"is {self.top_k}, of only {self.experts} experts")


class ProductKeySpec(ExpertsSpec):
    """A square grid of one-neuron experts, from which each of `heads` picks `top_k`.

    A head scores the rows and the columns with the two halves of a query of `key_dim` channels.
    With `key_dim` None, one linear map gives the scores directly.
    """

    heads: PositiveInt = 4
    top_k: PositiveInt = 8
    key_dim: int | None = Field(64, gt=0, multiple_of=2)

    @property
    def side(self) -> int:
        return isqrt(self.experts)

    def check(self, site: Site) -> None:
        if self.side**2 != self.experts:
            raise MisplacedError(
                ["experts"],
                f"product keys need a square number, such as {self.side**2} or "
                f"{(self.side + 1) ** 2}, not {self.experts}",
            )
        super().check(site)

    def _router_count(self, site: Site) -> int:
        if self.key_dim is None:
            return self.heads * 2 * self.side * site.width
        return self.heads * self.key_dim * (site.width + self.side)

    def parameter_count(self, site: Site) -> int:
        return self._router_count(site) + 2 * self.experts * site.width

    def flops_per_token(self, site: Site, context: int) -> int:
        return 2 * self._router_count(site) + 4 * self.heads * self.top_k * site.width

    def _picks(self) -> str:
        return f"{self.heads} × {self.top_k} of {self.experts}"


class PEER(ProductKeySpec):
    """Product-key experts alone, with GELU."""

    kind: Literal["peer"] = "peer"

    def describe(self) -> str:
        return f"peer ({self._picks()})"


class CrossDomainExperts(ProductKeySpec):
    """Product-key experts with SiLU, beside a SwiGLU of `hidden` channels for every token."""

    kind: Literal["cdmoe"] = "cdmoe"
    hidden: PositiveInt
    bias: bool = False

    @property
    def dense(self) -> MLP:
        return MLP(hidden=self.hidden, bias=self.bias)

    def parameter_count(self, site: Site) -> int:
        return super().parameter_count(site) + self.dense.parameter_count(site)

    def flops_per_token(self, site: Site, context: int) -> int:
        return super().flops_per_token(site, context) + self.dense.flops_per_token(site, context)

    def describe(self) -> str:
        return f"cross-domain experts ({self._picks()}, dense {self.hidden})"


class RoutedExperts(ExpertsSpec):
    """MLPs of `hidden` channels, each weighed by its `score` times `scale`.

    `normalize` first divides the picked scores by their sum plus `normalize_eps`. A fixed
    `selection_bias` for each expert sways the picking, but not the weights. Of `groups` equal runs
    of experts, only the `top_groups` with the best pairs are open to a token.

    `shared` adds an MLP of that many channels for every token, which `shared_gate` scales by a
    learned sigmoid. With `latent`, the picked experts work between two projections, at that width.
    `bias` is for those projections and the shared MLP.
    """

    kind: Literal["routed"] = "routed"
    top_k: PositiveInt = 2
    hidden: PositiveInt
    activation: Activation = "swiglu"
    score: Literal["softmax", "sigmoid"] = "softmax"
    normalize: bool = False
    normalize_eps: NonNegativeFloat = 1e-20
    scale: PositiveFloat = 1.0
    selection_bias: bool = False
    groups: PositiveInt = 1
    top_groups: PositiveInt = 1
    shared: PositiveInt | None = None
    shared_gate: bool = True
    latent: PositiveInt | None = None
    bias: bool = False

    @property
    def expert(self) -> MLP:
        return MLP(hidden=self.hidden, activation=self.activation)

    @property
    def shared_expert(self) -> MLP | None:
        return self.expert.replace(hidden=self.shared, bias=self.bias) if self.shared else None

    def check(self, site: Site) -> None:
        super().check(site)
        size, rest = divmod(self.experts, self.groups)
        if rest or (size < 2 and self.groups > 1):
            fault = f"{self.experts} experts do not split into {self.groups} groups of two or more"
            raise MisplacedError(["groups"], fault)
        if self.top_groups > self.groups or self.top_groups * size < self.top_k:
            fault = f"{self.top_groups} of {self.groups} groups cannot give {self.top_k} experts"
            raise MisplacedError(["top_groups"], fault)

    def _count(self, site: Site, experts: int) -> int:
        each = (self.latent or site.width) * (self.expert.projected_width + self.hidden)
        count = site.width * self.experts + experts * each
        if shared := self.shared_expert:
            count += shared.parameter_count(site) + self.shared_gate * site.width
        if self.latent:
            count += 2 * site.width * self.latent + self.bias * (site.width + self.latent)
        return count

    def parameter_count(self, site: Site) -> int:
        return self._count(site, self.experts)

    def flops_per_token(self, site: Site, context: int) -> int:
        return 2 * self._count(site, self.top_k)

    def describe(self) -> str:
        notes = [
            f"{self.top_k} of {self.experts}, each {self.hidden}",
            *[f"shared {self.shared}"] * bool(self.shared),
            *[f"latent {self.latent}"] * bool(self.latent),
            *["squared ReLU"] * (self.activation == "relu2"),
        ]
        return f"routed experts ({', '.join(notes)})"
