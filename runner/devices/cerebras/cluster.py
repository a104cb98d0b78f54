"""Reaching a Cerebras cluster, and what its client's failures mean."""

from __future__ import annotations

import os
import re
import socket
from contextlib import contextmanager
from pathlib import Path
from typing import Iterator

from runner.errors import DeviceUnavailable, InvalidInput, VersionMismatch, describe

SDK_CONFIG = "/opt/cerebras/config_v2"
CONNECT_S = 10.0
_LABEL = r"[A-Za-z0-9]([A-Za-z0-9-]{0,61}[A-Za-z0-9])?"


def checked_address(address: str) -> str:
    """The SDK puts the host into a shell command, unquoted."""
    found = re.fullmatch(rf"(?P<host>{_LABEL}(\.{_LABEL})*):(?P<port>[0-9]{{1,5}})", address)
    if not found or not 0 < int(found["port"]) < 1 << 16:
        raise InvalidInput(f"device.mgmt_address={address!r} is not a host name or IPv4 address, a colon and a port")
    # The SDK first runs `ping` on any other host, and gives up where that is not installed.
    return f"localhost:{found['port']}" if found["host"] == "127.0.0.1" else address


def checked_namespace(namespace: str) -> str:
    if not re.fullmatch(_LABEL, namespace):
        raise InvalidInput(f"device.mgmt_namespace={namespace!r} is not a name of letters, digits and inner hyphens")
    return namespace


def require_reachable(address: str | None) -> None:
    """Fails quickly. The SDK would trace the model first, and then retry for half a minute."""
    if address is None:
        config = os.environ.get("CSCONFIG_PATH", SDK_CONFIG)
        if not (Path(config).exists() or os.environ.get("KUBERNETES_SERVICE_HOST")):
            raise DeviceUnavailable(
                f"no cluster is named, here or in {config}: set device.mgmt_address=HOST:PORT, "
                "or device.validate_only=true to lower the model without one"
            )
        return
    host, _, port = address.rpartition(":")
    if host != "localhost" and {"grpc_proxy", "https_proxy", "http_proxy"} & os.environ.keys():
        return  # gRPC may get there through the proxy
    try:
        socket.create_connection((host, int(port)), CONNECT_S).close()
    except OSError as error:
        raise DeviceUnavailable(f"the cluster at {address} cannot be reached: {error.strerror or error}") from error


@contextmanager
def translating_errors() -> Iterator[None]:
    """Recognises errors by name, since connection failures share no base class, and one is a bare Exception."""
    try:
        yield
    except Exception as error:
        kinds, text = {kind.__name__ for kind in type(error).__mro__}, " ".join(str(error).split())
        if "ApplianceVersionError" in kinds:
            raise VersionMismatch(f"the SDK and the cluster do not fit: {text}") from error
        if "RpcError" in kinds and re.search(r"StatusCode\.(UNAVAILABLE|UNAUTHENTICATED|PERMISSION_DENIED)", text):
            raise DeviceUnavailable(f"the cluster does not admit this client: {error.details()}") from error  # type: ignore[attr-defined]
        if "ClusterConfigError" in kinds or "Failed to ping" in text:
            raise DeviceUnavailable(f"the cluster cannot be reached: {describe(error)}") from error
        raise
