from comex_fast.data.datasets import Picture
from comex_fast.inference.classifier import Classifier

__all__ = ["Classifier", "Picture"]
