"""Compiled programs in files: `model.exec`, and the cache that is made of such files."""
