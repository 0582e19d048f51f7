"""The operators of the com.microsoft domain, as onnxruntime computes them."""
