"""Cross-entropy of the base-class expert, on labelled rows alone."""

from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from comex_fast.methods.batch import Rows
from comex_fast.methods.method import Method, Outcome


class Pretraining(Method):
    def trained_parameters(self) -> list[nn.Parameter]:
        return [self.experts.base_class]

    def forward(self, features: Tensor, rows: Rows, images: Tensor | None = None) -> Outcome:
        logits = self.ops.cosine_logits(features.flatten(0, 1), self.experts.base_class)
        temperature, smoothing = self.settings.temperature, self.settings.label_smoothing
        loss = cross_entropy(logits / temperature, rows.labels.repeat(len(features)), label_smoothing=smoothing)
        return Outcome(loss, loss.detach().repeat(self.experts.num_heads))
