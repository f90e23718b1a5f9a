"""Export to ONNX, by way of the Hugging Face export."""
