"""The leakage study's pruning and quantisation, applied to a message at the cut layer."""

from torch import Generator, Tensor

from vfl_repro.inference.defenses.base import InferenceDefense
from vfl_repro.leakage.defenses import Pruning, Quantization


class Compressed(InferenceDefense):
    """Compresses each batch's gradients to protect labels, or embeddings to protect features."""

    def __init__(self, method: Pruning | Quantization, protects: str) -> None:
        self.method, self.protects = method, protects

    def protect_embedding(self, embedding: Tensor, client: int, generator: Generator) -> Tensor:
        if self.protects == "labels":
            return embedding
        plain = embedding.detach()
        # Rounding has no slope, so the gradient passes it unchanged.
        return self.method.protect_tensor(plain, generator) + (embedding - plain)

    def protect_gradient(
        self, gradient: Tensor, labels: Tensor, client: int, generator: Generator
    ) -> Tensor:
        if self.protects == "features":
            return gradient
        return self.method.protect_tensor(gradient, generator)
