"""Libraries that report their use to their makers are told not to, unless the user has chosen otherwise."""

import os
import sys

VARIABLES = {"MLFLOW_DISABLE_TELEMETRY": "true", "HF_HUB_DISABLE_TELEMETRY": "1", "ORT_DISABLE_TELEMETRY": "1"}


def turn_off() -> None:
    """It must come before their imports, some of which send an event."""
    for name, value in VARIABLES.items():
        os.environ.setdefault(name, value)
    # OpenVINO has no such variable, but does without this package if it cannot be imported.
    sys.modules.setdefault("openvino_telemetry", None)  # type: ignore[arg-type]
