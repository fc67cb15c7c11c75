"""A trained policy: its file, its step, `Policy`, and the ONNX export."""
