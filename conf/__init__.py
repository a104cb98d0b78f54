"""Hydra finds the YAML files through this package."""
