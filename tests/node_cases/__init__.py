"""ONNX's node tests: running them, their recorded results, and the table of operators made from those."""
