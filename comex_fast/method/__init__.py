"""ComEx: the experts, the queue and the objective. Tensors in, tensors out."""
