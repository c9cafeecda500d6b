"""`stridewise info`: what this installation runs on and with."""

import json
import platform
import sys
from typing import Annotated, Any

import typer

from stridewise import __version__
from stridewise.cli import machine, options

FORMAT_VERSION = 1
_OPTIONAL = (*machine.MODEL_PACKAGES, *machine.PEER_PACKAGES, "matplotlib", "nvidia-cudnn-frontend", "triton")


def info(
    model: Annotated[str | None, typer.Argument(metavar="[FILE]", help="A saved model.", show_default=False)] = None,
    as_json: options.Json = False,
) -> None:
    """Show versions, the CPU and its kernel target, threads, the cache folder, engines and peers; or a saved model."""
    if model is not None:
        from stridewise.cli.saved import info as saved

        facts = saved.gather(model)
        print(json.dumps(facts, indent=2) if as_json else saved.describe(facts))
        return
    facts = gather()
    print(json.dumps(facts, indent=2) if as_json else describe(facts))
    if warning := machine.thread_warning(facts["threads"], facts["cpus"], facts["cpu_quota"]):
        print(f"warning: {warning}", file=sys.stderr)


def gather() -> dict[str, Any]:
    import torch

    from stridewise import codegen, engines
    from stridewise.planning.hardware import cpu_name

    target = codegen.host_target()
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
        "threads": torch.get_num_threads(),
        "target": target and {"name": target.name, "vector_bytes": target.vector_bytes, "registers": target.registers},
        "gpus": [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())],
        "cache": str(codegen.cache_dir()),
        "engines": [engine.name for engine in engines.registered()],
        "optional": {name: machine.version_of(name) for name in _OPTIONAL},
    }


def describe(facts: dict[str, Any]) -> str:
    target, quota, optional = facts["target"], facts["cpu_quota"], facts["optional"]
    rows = {
        "versions": ", ".join(f"{name} {version}" for name, version in facts["versions"].items()),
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
