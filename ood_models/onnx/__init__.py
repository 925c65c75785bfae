"""A saved detector as one ONNX graph: scoring in tensor operations that suit any image size."""
