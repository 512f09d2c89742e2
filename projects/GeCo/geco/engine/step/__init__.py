"""One optimization step: the trainer, its gradients and its optimizer."""
