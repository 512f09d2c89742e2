"""ONNX export: the graphs, their tracing and quantization, and verification against PyTorch."""
