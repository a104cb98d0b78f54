"""ONNX Runtime: the whole step as one graph, with no torch arithmetic at run time."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import onnxruntime
import torch

from runner.devices.graph import GraphDevice
from runner.devices.onnxruntime import providers as execution_providers
from runner.devices.onnxruntime.executable import OnnxExecutable
from runner.devices.onnxruntime.sessions import CPU, OPTIMIZED, BoundSession
from runner.errors import DeviceUnavailable, InvalidInput, listing
from runner.host import machine
from runner.protocol.job import DeviceSettings
from runner.protocol.result import flattened
from runner.storage.secrets import SECRETS

ERRORS_ONLY = 3
# By default it rounds the input of a quantized weight to 8 bits too, which is another format than the model's.
EXACT_INPUTS = {"session.qdq_matmulnbits_accuracy_level": 1}
EXACT_SUMS = "session.x64quantprecision"
SCRIPT = """
import os

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
import onnxruntime

def run(path, inputs):
    options = onnxruntime.SessionOptions()
    for key, value in {entries!r}.items():
        options.add_session_config_entry(key, value)
    session = onnxruntime.InferenceSession(path, options, {providers!r}, enable_fallback=False)
    return dict(zip([output.name for output in session.get_outputs()], session.run(None, inputs)))
"""


class OnnxRuntime(GraphDevice):
    features = GraphDevice.features | {"fp8", "profile", "threads"}
    run_time_keys = ("precision", "providers", "options", "provider_libraries", "provider_options")
    rewrites = (
        "convolution_gradients",
        "grouped_gradients",
        "winograd",
        "sums",
        "unsigned_hash",
        "masked_rows",
        "broadcasts",
        "quantized_products",
    )
    executable_class = OnnxExecutable
    shares_kernels_with_onnxruntime = True

    def __init__(
        self,
        settings: DeviceSettings,
        providers: Sequence[str] = (CPU,),
        provider_libraries: Sequence[str] | None = None,
        provider_options: dict[str, dict[str, Any]] | None = None,
    ) -> None:
        super().__init__(settings)
        onnxruntime.disable_telemetry_events()  # the caller of the Python API may have imported it first
        self._libraries, given = provider_libraries or (), provider_options or {}
        for name, options in given.items():
            if name not in providers or not isinstance(options, dict):
                form = f"device.provider_options.PROVIDER.NAME, for a provider among {listing(providers)}"
                raise InvalidInput(f"device.provider_options.{name} is not of the form {form}")
        for library in self._libraries:
            execution_providers.register(library)
        execution_providers.require(providers, self._libraries)
        precision = self.choose_precision(*execution_providers.precisions(providers))
        self._providers = {
            name: execution_providers.configured(name, precision, given.get(name, {})) for name in providers
        }
        self.arithmetic = execution_providers.arithmetic(precision, self._providers)
        self.computes_on = execution_providers.torch_device(providers[0], settings.index)

    def open_graph(self, path: Path, profile_in: Path | None = None) -> BoundSession:
        """With `profile_in`, the session writes its profile and its optimized graph into that folder."""
        options, index = onnxruntime.SessionOptions(), self.settings.index
        options.log_severity_level = ERRORS_ONLY
        options.intra_op_num_threads = self.settings.threads or torch.get_num_threads()
        options.enable_mem_pattern = False  # it would allocate all activations once more in the second step
        # Threads that spin on after a run would compete with the reference's.
        entries: dict[str, Any] = {"session.force_spinning_stop": 1, "session.record_ep_graph_assignment_info": 1}
        if profile_in:
            options.enable_profiling, options.profile_file_prefix = True, str(profile_in / "onnxruntime")
            options.optimized_model_filepath = str(profile_in / OPTIMIZED)
            entries["session.optimized_model_external_initializers_file_name"] = "optimized.weights"
        for key, value in _as_text(entries | EXACT_INPUTS | self.settings.options).items():
            options.add_session_config_entry(key, value)

        built_in = []
        for name, own in self._providers.items():
            board = None if name == CPU else index
            if self._libraries:
                execution_providers.add(options, name, own, board)
            else:
                built_in.append((name, own if board is None else {"device_id": str(board), **own}))
        session = onnxruntime.InferenceSession(path, options, built_in or None, enable_fallback=False)
        # A provider that fails to start is dropped with no more than a line in the log.
        if dropped := set(self._providers) - set(session.get_providers()):
            raise DeviceUnavailable(f"{listing(dropped)} did not start; the worker's log says why")
        return BoundSession(session, path, index)

    def int8_caveat(self) -> str | None:
        is_exact = _as_text(self.settings.options).get(EXACT_SUMS) == "1"
        if is_exact or list(self._providers) != [CPU] or not machine.lacks_vnni():
            return None
        return f"This CPU lacks VNNI, so ONNX Runtime's 8-bit sums can saturate. Try device.options.{EXACT_SUMS}=1."

    def script(self, options: dict[str, Any]) -> str | None:
        if self._libraries:
            return None
        providers = [  # a reproducer leaves the machine, so it gets no secret and no path
            (name, {key: x for key, x in SECRETS.public(own, "device").items() if "/" not in x})
            for name, own in self._providers.items()
        ]
        return SCRIPT.format(entries=_as_text(EXACT_INPUTS | options), providers=providers)

    def versions(self) -> dict[str, str]:
        return super().versions() | {"onnxruntime": onnxruntime.__version__}

    def details(self) -> dict[str, Any]:
        return super().details() | {"providers": ", ".join(self._providers)}


def _as_text(options: dict[str, Any]) -> dict[str, str]:
    """The names have dots, at which Hydra has nested them."""
    return {key: str(int(value) if isinstance(value, bool) else value) for key, value in flattened(options)}
