"""Post-training quantization and NPU compilation of ONNX models."""
