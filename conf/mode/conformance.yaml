name: conformance
