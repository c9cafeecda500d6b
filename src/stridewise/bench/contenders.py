"""Who can be timed, and on what."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from importlib.util import find_spec

from stridewise.bench.case import Case
from stridewise.errors import ArgumentError

OURS = "stridewise"
EAGER = "eager"
TUNED = "tuned"
SAVED = "saved"


@dataclass(frozen=True)
class Contender:
    """`setup` and `conversion` name functions in `runners`, as "module:function"."""

    name: str
    setup: str  # takes (Case, CaseFiles, threads) in the contender's process, and returns its variants
    conversion: str | None = None  # for one that runs outside torch: takes (Case, CaseFiles), and returns a folder
    dtypes: Mapping[str, tuple[str, ...]] = field(default_factory=dict)  # those it then runs, with the packages needed
    environment: Mapping[str, str] = field(default_factory=dict)

    def source(self, case: Case) -> str | None:
        """The conversion that eager's process must make for this contender, if any."""
        return self.conversion or ("conversions:torchao" if case.spec.quantized else None)

    def obstacle(self, case: Case) -> str | None:
        """Why this contender sits the case out, if it does."""
        if self.name == SAVED and (case.train or case.spec.device != "cpu"):
            return "timed only for inference on the CPU"
        if not self.conversion:
            return None
        if case.train or case.spec.dtype not in self.dtypes or case.spec.device != "cpu":
            return f"timed only for inference on the CPU, in {' or '.join(self.dtypes)}"
        missing = [module for module in self.dtypes[case.spec.dtype] if find_spec(module) is None]
        extra = "onnx-peers" if missing and missing[0] in _ORT + _OPENVINO else "peers"
        return f"{missing[0]} is not installed; the `{extra}` extra brings it" if missing else None


_ORT, _OPENVINO, _NCNN = ("onnxruntime", "onnx"), ("openvino", "onnx"), ("ncnn", "pnnx")
CONTENDERS = {
    contender.name: contender
    for contender in (
        Contender(OURS, "torch_runners:stridewise"),
        Contender(TUNED, "torch_runners:tuned"),
        Contender(SAVED, "torch_runners:saved"),
        Contender(EAGER, "torch_runners:eager"),
        Contender("inductor", "torch_runners:inductor", environment={"TORCHINDUCTOR_FREEZING": "1"}),
        Contender("onnxruntime", "onnx_runners:onnxruntime", "conversions:onnx", {"float32": _ORT, "int8": _ORT}),
        Contender(
            "openvino",
            "onnx_runners:openvino",
            "conversions:onnx",
            {"float32": _OPENVINO, "bfloat16": _OPENVINO, "int8": (*_OPENVINO, "nncf")},
        ),
        Contender("ncnn", "ncnn_runner:ncnn", "conversions:ncnn", {"float32": _NCNN, "bfloat16": _NCNN}),
    )
}
PEERS = tuple(name for name in CONTENDERS if name not in (OURS, TUNED, SAVED))


def choose(against: str) -> list[Contender]:
    """The contenders in a comma-separated list, and the two that every ratio needs: stridewise and eager."""
    names = {name.strip() for name in against.split(",")} - {""}
    if "all" in names:
        names = names - {"all"} | set(PEERS)
    if unknown := sorted(names - set(CONTENDERS)):
        raise ArgumentError(f"--against takes {', '.join((*PEERS, TUNED, SAVED))} or all, but got {unknown[0]!r}")
    return [contender for name, contender in CONTENDERS.items() if name in {OURS, EAGER, *names}]
