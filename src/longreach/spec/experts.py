"""Specs of the expert layers: single neurons found by product keys, and routed MLPs."""

from math import isqrt
from typing import Literal

from pydantic import Field, NonNegativeFloat, PositiveInt

from longreach.spec.layer import FeedForwardSpec, Site
from longreach.spec.mlp import MLP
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
    """SwiGLUs of `hidden` channels, weighed by a softmax over all of them.

    `shared` adds a SwiGLU of that many channels for every token, scaled by a learned sigmoid.
    """

    kind: Literal["routed"] = "routed"
    top_k: PositiveInt = 2
    hidden: PositiveInt
    shared: PositiveInt | None = None

    def _count(self, site: Site, experts: int) -> int:
        shared = 3 * self.shared + 1 if self.shared else 0
        return site.width * (self.experts + 3 * experts * self.hidden + shared)

    def parameter_count(self, site: Site) -> int:
        return self._count(site, self.experts)

    def flops_per_token(self, site: Site, context: int) -> int:
        return 2 * self._count(site, self.top_k)

    def describe(self) -> str:
        shared = f", shared {self.shared}" if self.shared else ""
        return f"routed experts ({self.top_k} of {self.experts}, each {self.hidden}{shared})"
