"""Exporters: from a Step to one ONNX graph that holds its forward pass, backward pass and update."""
