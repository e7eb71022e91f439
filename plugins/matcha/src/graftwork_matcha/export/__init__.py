"""ONNX: from tokens to a mel, and whole voices for Piper and sherpa-onnx."""
