"""`stridewise info`: what this installation runs on and with."""

import importlib
import json
import platform
import sys
from importlib.util import find_spec
from typing import Annotated, Any

import typer

from stridewise import __version__, torch_version
from stridewise.bench import machine
from stridewise.cli import options
from stridewise.explaining import spelled_sizes
from stridewise.saved.format import SavedFile
from stridewise.saved.model import signatures
from stridewise.system import default_threads

FORMAT_VERSION = 1
_OPTIONAL = ("torch", *machine.MODEL_PACKAGES, *machine.PEER_PACKAGES, "matplotlib", "nvidia-cudnn-frontend", "triton")


def info(
    model: Annotated[str | None, typer.Argument(metavar="[FILE]", help="A saved model.", show_default=False)] = None,
    as_json: options.Json = False,
) -> None:
    """Show versions, the CPU and its kernel target, threads, the cache folder, engines and peers; or a saved model."""
    if model is not None:
        facts = gather_saved(model)
        print(json.dumps(facts, indent=2) if as_json else describe_saved(facts))
        return
    facts = gather()
    print(json.dumps(facts, indent=2) if as_json else describe(facts))
    threads = machine.thread_warning(facts["threads"], facts["cpus"], facts["cpu_quota"])
    for warning in filter(None, (threads, sys.modules.get("torch") and torch_version.obstacle())):
        print(f"warning: {warning}", file=sys.stderr)


def gather() -> dict[str, Any]:
    from stridewise import codegen, engines
    from stridewise.planning.hardware import cpu_name

    target, torch = codegen.host_target(), find_spec("torch") and importlib.import_module("torch")
    return {
        "format_version": FORMAT_VERSION,
        "versions": {
            "stridewise": __version__,
            "python": platform.python_version(),
            **{name: machine.version_of(name) for name in ("torch", "llvmlite", "numpy")},
        },
        "platform": f"{platform.system()} {platform.machine()}",
        "cpu": cpu_name(),
        "cpus": machine.usable_cpus(),
        "cpu_quota": machine.cpu_quota(),
        "threads": torch.get_num_threads() if torch else default_threads(),
        "target": target and {"name": target.name, "vector_bytes": target.vector_bytes, "registers": target.registers},
        "gpus": [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())] if torch else [],
        "cache": str(codegen.cache_dir()),
        "engines": [engine.name for engine in engines.registered()],
        "optional": {name: machine.version_of(name) for name in _OPTIONAL},
    }


def describe(facts: dict[str, Any]) -> str:
    target, quota, optional = facts["target"], facts["cpu_quota"], facts["optional"]
    rows = {
        "versions": ", ".join(f"{name} {version}" for name, version in facts["versions"].items() if version),
        "cpu": f"{facts['cpu']} ({facts['platform']})",
        "target": f"{target['name']}, {target['registers']} registers of {8 * target['vector_bytes']} bits"
        if target
        else "none: there are no kernels for this platform, so everything runs on ATen",
        "threads": f"{facts['threads']} on {facts['cpus']} CPUs" + (f", with a quota of {quota:g}" if quota else ""),
        "gpus": ", ".join(facts["gpus"]),
        "cache": facts["cache"],
        "engines": ", ".join(facts["engines"]),
        "installed": ", ".join(f"{name} {version}" for name, version in optional.items() if version),
        "missing": ", ".join(name for name, version in optional.items() if not version),
    }
    return "\n".join(f"{name:<10} {value or 'none'}" for name, value in rows.items())


def gather_saved(path: str) -> dict[str, Any]:
    """Only the header is read, and none of the file's code runs."""
    with SavedFile(path) as file, file.checked():
        description = file.description
        sizes = {name: tensor["data_offsets"][1] - tensor["data_offsets"][0] for name, tensor in file.tensors.items()}
        return {
            "format_version": 1,
            "path": path,
            "file_version": file.version,
            "bytes": file.size,
            "weight_bytes": sum(size for name, size in sizes.items() if name.startswith("weight.")),
            "targets": {name: entry["targets"] for name, entry in description["architectures"].items()},
            "open": description.get("open"),
            **{
                key: description[key]
                for key in ("stridewise", "threads", "inputs", "outputs", "batch_sizes", "programs")
            },
        }


def describe_saved(facts: dict[str, Any]) -> str:
    rows = [
        ("file", f"{facts['path']}, format {facts['file_version']}, written by stridewise {facts['stridewise']}"),
        ("size", f"{facts['bytes']:,} bytes, of which {facts['weight_bytes']:,} are weights"),
        ("targets", ", ".join(name for names in facts["targets"].values() for name in names)),
        ("threads", f"planned for {facts['threads']}; any number will run it"),
    ]
    if facts["batch_sizes"]:
        rows.append(("batches", f"any N, in pieces of {', '.join(map(str, facts['batch_sizes']))}"))
    pairs = zip(signatures(facts, "inputs"), signatures(facts, "outputs"), strict=True)
    lines = [f"{inputs} -> {outputs}" for inputs, outputs in pairs]
    if facts["open"]:
        rows += [("takes", lines[0]), *(("open", line) for line in spelled_sizes(facts["open"]["sizes"]))]
        rows.append(("programs", str(len(facts["programs"]))))
    else:
        rows += [(f"program {number}", line) for number, line in enumerate(lines)]
    return "\n".join(f"{name:<10} {value}" for name, value in rows)
