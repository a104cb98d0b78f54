"""Quantized layers in a plain form, whose codes and scales are ordinary tensors."""
