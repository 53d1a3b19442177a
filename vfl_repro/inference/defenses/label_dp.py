"""Label differential privacy by randomised response."""

import math

import numpy as np
import torch
from torch import Generator, Tensor, nn

from vfl_repro.errors import require_number
from vfl_repro.federation.defense import Plan, Received
from vfl_repro.federation.modules import Federation
from vfl_repro.inference.defenses.base import Guarantee, InferenceDefense


class LabelDP(InferenceDefense):
    """Each label is randomised once, and nothing in the training sees the true one again."""

    protects = "labels"

    def __init__(self, epsilon: float = 1.0) -> None:
        self.epsilon = require_number("defense.epsilon", epsilon, high=30.0, above=True)
        self._classes = 2

    def adapt(self, federation: Federation, plan: Plan) -> Federation:
        self._classes = len(plan.data.class_names)
        return federation

    @property
    def _redrawn(self) -> float:
        """The chance that a label is drawn afresh from all classes, its own included."""
        return self._classes / (math.exp(self.epsilon) + self._classes - 1)

    def protect_labels(self, labels: np.ndarray, generator: np.random.Generator) -> np.ndarray:
        redrawn = generator.random(len(labels)) < self._redrawn
        return np.where(redrawn, generator.integers(self._classes, size=len(labels)), labels)

    def loss(self, top: nn.Module, received: Received, generator: Generator) -> Tensor:
        """The likelihood of the randomised labels, so that the top still learns the true ones'."""
        true = top(torch.cat(list(received.embeddings), dim=1)).softmax(1)
        randomised = (1 - self._redrawn) * true + self._redrawn / self._classes
        return nn.functional.nll_loss(randomised.log(), received.labels)

    def guarantee(self) -> Guarantee:
        return Guarantee(
            self.epsilon,
            "ε covers each label in all that the clients see, and the choice of the epoch. It does "
            "not hide what the features tell of the label, and takes initial weights as public.",
        )
