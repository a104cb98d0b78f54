"""`mode=conformance`: whether a device keeps the promises of runner/devices/base.py, and of its features."""
