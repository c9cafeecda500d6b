"""What a saved model holds. Only its header is read, and none of its code runs."""

from typing import Any

from stridewise.saved.format import SavedFile
from stridewise.saved.model import signatures


def gather(path: str) -> dict[str, Any]:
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
            **{
                key: description[key]
                for key in ("stridewise", "threads", "inputs", "outputs", "batch_sizes", "programs")
            },
        }


def describe(facts: dict[str, Any]) -> str:
    rows = [
        ("file", f"{facts['path']}, format {facts['file_version']}, written by stridewise {facts['stridewise']}"),
        ("size", f"{facts['bytes']:,} bytes, of which {facts['weight_bytes']:,} are weights"),
        ("targets", ", ".join(name for names in facts["targets"].values() for name in names)),
        ("threads", f"planned for {facts['threads']}; any number will run it"),
    ]
    if facts["batch_sizes"]:
        rows.append(("batches", f"any N, in pieces of {', '.join(map(str, facts['batch_sizes']))}"))
    pairs = zip(signatures(facts, "inputs"), signatures(facts, "outputs"), strict=True)
    rows += [(f"program {number}", f"{inputs} -> {outputs}") for number, (inputs, outputs) in enumerate(pairs)]
    return "\n".join(f"{name:<10} {value}" for name, value in rows)
