from comex_fast.inference.predictor import REJECTED, Answer, Predictor

__all__ = ["REJECTED", "Answer", "Predictor"]
