"""`device.file`: an ONNX file from another tool chain."""
