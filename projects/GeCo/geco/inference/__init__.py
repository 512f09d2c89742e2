"""`Segmenter`, its PyTorch and ONNX back ends, and its results."""
