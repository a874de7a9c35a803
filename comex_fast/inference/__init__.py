"""From a trained model to answers: the one predictor, and the classifier and ONNX file around it."""
