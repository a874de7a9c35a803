from comex_fast.inference.classifier import Classifier, Picture

__all__ = ["Classifier", "Picture"]
