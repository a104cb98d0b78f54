"""One job as plain data: what the supervisor hands to the worker."""

from __future__ import annotations

import dataclasses
import json
from dataclasses import dataclass, field
from typing import Any, Literal

from runner.protocol.optimizer import Optimizer
from runner.protocol.shapes import Shapes

Exporter = Literal["fx2onnx", "legacy"]
Target = Literal["infer", "train"]
ScaleMetric = Literal["amax", "manual_scale", "mse"]
LEGACY_EXPORTER_VARIABLE = "MNCORE_USE_LEGACY_ONNX_EXPORTER"  # MLSDK's own switch, read when Python starts
DEVICE_MODES = ("check", "conformance")  # they bring their own models, and read no model or data keys
# What every worker needs, by import name and by the name to install.
WORKER_PACKAGES = {"torch": "torch", "numpy": "numpy", "safetensors": "safetensors", "PIL": "pillow"}
DEFAULT_BATCH_SIZE = 8
PLANS = ("ddp", "fsdp", "tp")  # of mode.parallel
PATIENCE_S = 600.0  # as torch's own for NCCL
GROUPS = ("device", "model", "mode", "data", "optimizer")
# Config keys that say how a job is run, and leave its result as it is.
INCIDENTAL = {"timeout", "tracking", "cache_dir", "cache_limit_gb", "fail_fast", "retry_failed", "known_failures"}
INCIDENTAL |= {"device.exclusive", "device.warm", "mode.checkpoint_every", "rerun", "objective"}
# The defaults of the keys that an older result may lack. A job's folder is named after such a key only if it has
# another value, so that a release can add keys and older sweeps still resume.
ADDED_DEFAULTS: dict[str, Any] = {"reference.device": "cpu", "mode.layers": True, "mode.gradients": True}
ADDED_DEFAULTS["device.compile_update"] = False


@dataclass(frozen=True)
class Plugin:
    """A device, model or dataset: the class to build, and the config keys that are its own."""

    name: str
    target: str
    options: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class DeviceSettings:
    """The keys that all devices share. None leaves the choice to the device."""

    index: int | None = None
    precision: str | None = None
    options: dict[str, Any] = field(default_factory=dict)  # for the compiler
    exporter: Exporter = "fx2onnx"
    threads: int | None = None  # on the host
    compile_only: bool = False  # nothing will run
    offline: bool = False  # and the hardware need not be there
    profile: bool = False  # a profile will be asked for, which some compilers must know
    compile_update: bool = False  # torch.compile gets the optimizer's step too


@dataclass(frozen=True)
class WeightsSource:
    pretrained: bool = False
    checkpoint: str | None = None
    cache_dir: str | None = None
    checkpoint_key: str | None = None


@dataclass(frozen=True)
class Fp8:
    scale_metric: ScaleMetric
    scale: int  # for `manual_scale`: tensors are multiplied by two to this power before they are rounded


@dataclass(frozen=True)
class Mode:
    """All modes share these keys, so that a sweep can cross modes. The metadata holds their ranges."""

    name: Literal["infer", "train", "generate", "compile", "check", "conformance"]
    exporter: Exporter = "fx2onnx"
    target: Target = "infer"  # of `compile`
    export_weights: bool = True
    save_executable: bool = False
    reload: bool = False
    compare_steps: int | None = field(default=None, metadata={"gt": 0})
    steps: int | None = field(default=None, metadata={"gt": 0})
    epochs: int | None = field(default=None, metadata={"gt": 0})
    repeat_batch: bool | None = None
    eval_every: int | None = field(default=None, metadata={"gt": 0})
    eval_batch_size: int | None = field(default=None, metadata={"gt": 0})
    min_accuracy: float | None = field(default=None, metadata={"ge": 0, "lt": 1})
    tolerance: float | None = field(default=None, metadata={"ge": 0, "lt": 1})  # a tensor of zeros is off by 1
    shapes: Shapes = field(default_factory=Shapes)
    layers: bool = True
    gradients: bool = True
    surrogates: list[str] | None = None  # the functions whose backward pass is not meant to be their slope
    require: Literal["matched", "ran"] | None = None  # None: `matched`, wherever there is something to compare with
    checkpoint_every: int | None = field(default=None, metadata={"ge": 0})  # None: by the clock; 0: never
    resume: str | None = None
    global_batch_size: int | None = field(default=None, metadata={"gt": 0})
    device_iterations: int = field(default=1, metadata={"gt": 0})
    replicas: int = field(default=1, metadata={"gt": 0})  # on all nodes together
    parallel: str | None = None  # ddp, fsdp, tp, or a function's dotted path. None: ddp, where replicas are processes
    nodes: int = field(default=1, metadata={"gt": 0})
    node_rank: int = field(default=0, metadata={"ge": 0})
    rendezvous: str | None = None  # host:port on the first node

    @property
    def trains(self) -> bool:
        """Whether the job's model gets a training step."""
        return (self.target if self.name == "compile" else self.name) == "train"

    def problem_with_plan(self) -> str | None:
        """A job that names a plan must not pass without it."""
        if self.parallel is None:
            return None
        if self.parallel not in PLANS and not {".", ":"} & set(self.parallel):
            return f"mode.parallel={self.parallel} is none of {', '.join(PLANS)}, nor the dotted path of a function"
        if self.name != "train":
            return f"mode.parallel shards a training step, which mode={self.name} does not run"
        return "mode.parallel needs mode.replicas=2 or more" if self.replicas < 2 else None


@dataclass(frozen=True)
class Symptom:
    """How a job failed, which is what locating looks for in its parts."""

    kind: Literal["check", "error", "crashed", "timeout"]
    checks: list[str] = field(default_factory=list)  # those that failed
    message: str = ""  # of an error; of a crash, the signal or exit status
    seconds: float | None = None  # the job's timeout

    @property
    def is_fatal(self) -> bool:
        return self.kind in ("crashed", "timeout")


@dataclass(frozen=True)
class Job:
    device: Plugin
    settings: DeviceSettings
    mode: Mode
    folder: str
    stand_in: Plugin | None = None  # runs the job if the machine has no trace of the device
    allow_fallback: bool = True
    reference_device: str = "cpu"  # a torch device, for the reference and the replays
    model: Plugin | None = None  # None where an executable comes without it
    weights: WeightsSource = field(default_factory=WeightsSource)
    fp8: Fp8 | None = None  # of the model's linear layers
    graph_file: str | None = None  # device.file
    quantize: str | None = None  # a recipe, or a function's dotted path
    transform: Plugin | None = None  # a function and its keywords, for the device's copy of the model
    data: Plugin = field(default_factory=lambda: Plugin("synthetic", "runner.datasets.synthetic.Synthetic"))
    data_workers: int = 0
    optimizer: Optimizer = field(default_factory=lambda: Optimizer("sgd", lr=0.0))
    batch_size: int = 1
    seed: int = 0
    import_paths: list[str] = field(default_factory=list)
    # Of the supervisor's environment, whichever interpreter runs the worker.
    main_versions: dict[str, str] = field(default_factory=dict)
    executable: str | None = None
    cache_dir: str | None = None
    cache_limit_gb: float = 0.0
    locate: bool = False
    skip_damaged: bool = False
    chose_batch_size: bool = False  # it is not merely the default
    env: dict[str, str | None] = field(default_factory=dict)  # device.env, which the worker has been started with
    libraries: list[str] = field(default_factory=list)  # whose versions matter to the model and the data
    local_rank: int = 0  # among the replicas of this node
    patience_s: float = PATIENCE_S  # how long a rank may keep the others waiting
    symptom: Symptom | None = None  # for the worker that locates, after the job's own has died

    @property
    def replicas(self) -> int:
        return self.mode.replicas if self.mode.trains else 1

    @property
    def micro_batches(self) -> int:
        """In each update, over all replicas."""
        total = self.mode.global_batch_size if self.mode.trains else None
        return total // self.batch_size if total else self.replicas

    @property
    def follows_another_node(self) -> bool:
        return self.replicas > 1 and self.mode.node_rank > 0

    def to_json(self) -> str:
        return json.dumps(dataclasses.asdict(self), indent=2)

    @classmethod
    def from_json(cls, text: str) -> Job:
        fields = json.loads(text)
        fields["mode"]["shapes"] = Shapes(**fields["mode"]["shapes"])
        parts: dict[str, type] = dict.fromkeys(("device", "stand_in", "model", "transform", "data"), Plugin)
        parts.update(settings=DeviceSettings, mode=Mode, optimizer=Optimizer)
        parts.update(weights=WeightsSource, fp8=Fp8, symptom=Symptom)
        for name, part in parts.items():
            if fields[name] is not None:
                fields[name] = part(**fields[name])
        return cls(**fields)
