"""Spec of the dense feed-forward layer."""

from typing import Literal

from pydantic import PositiveInt

from longreach.spec.layer import Export, FeedForwardSpec, MemoryExport, Site, linear_count

Activation = Literal["swiglu", "relu2"]


class MLP(FeedForwardSpec):
    """SwiGLU, or a squared ReLU. Its memory, if exported, is the linear branch before gating."""

    kind: Literal["mlp"] = "mlp"
    hidden: PositiveInt
    activation: Activation = "swiglu"
    bias: bool = False
    export_memory: str | None = None

    @property
    def projected_width(self) -> int:
        return self.hidden * (2 if self.activation == "swiglu" else 1)

    def parameter_count(self, site: Site) -> int:
        return linear_count(site.width, self.projected_width, self.bias) + linear_count(
            self.hidden, site.width, self.bias
        )

    def flops_per_token(self, site: Site, context: int) -> int:
        return 2 * site.width * (self.projected_width + self.hidden)

    def exports(self, site: Site) -> dict[str, Export]:
        return {self.export_memory: MemoryExport(self.hidden)} if self.export_memory else {}

    def describe(self) -> str:
        return f"mlp ({self.hidden}{', squared ReLU' * (self.activation == 'relu2')})"
