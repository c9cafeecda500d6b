"""A saved model of each format version, which every later release must open.

`python -m tests.released.test_saved_model` writes the one of today's version, and refuses to write it again.
"""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import stridewise as sw
from stridewise.cli import info
from stridewise.saved.format import SavedFile
from tests.engines.harness import needs_kernels
from tests.saved.harness import Net, assert_close, build_c, run_c, seeded, tools

MODEL = Path(__file__).parent / "data/saved/version1.stridewise"
ANSWERS = MODEL.with_suffix(".json")
OPEN = MODEL.with_name("version2.stridewise")  # of the same net, with an open batch
WITH_C = Path(__file__).parent / "data/45234f4/net.stridewise"  # of the same net
INPUTS = np.sin(np.arange(3 * 32 * 24 * 24)).astype(np.float32).reshape(3, 32, 24, 24), np.array([4, 0, 2])

# A loader from docs/reference/saved-format.md alone. It does what `sw.load` does, for which there is no Python on qemu.
LOADER = """
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
{declarations}
static const void *imports[] = {{{imports}}};
static float image[3 * 32 * 24 * 24], features[3 * 32 * 24 * 24], logits[9];
static long label[] = {{4, 0, 2}};
#define ENTRY(offset) ((long (*)(long, long, long, long, long, long))(code + offset))

int main(int argc, char **argv) {{
    char *code = mmap(0, {size}, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (!fread(code, {size}, 1, stdin) || !fread(image, sizeof image, 1, stdin)) return 1;
    memcpy(code + {size} - sizeof imports, imports, sizeof imports);
    mprotect(code, {size}, PROT_READ | PROT_EXEC);
    void *inputs[] = {{image, label}}, *outputs[] = {{features, logits}};
    long model;
    if (ENTRY({usable})(0, 0, 0, 0, 0, 0) != 1) return 2;
    if (ENTRY({start})(open(argv[1], O_RDONLY), {tensors}, 0, 2, (long)&model, 0)) return 3;
    if (ENTRY({run_timed})(model, 0, 3, (long)inputs, (long)outputs, 0)) return 4;
    ENTRY({destroy})(model, 0, 0, 0, 0, 0);
    return !fwrite(logits, sizeof logits, 1, stdout);
}}
"""


def answers():
    return np.array(json.loads(ANSWERS.read_text()), np.float32)


@pytest.fixture(autouse=True)
def _any_target(monkeypatch):
    monkeypatch.delenv("STRIDEWISE_TARGET", raising=False)


@needs_kernels
@pytest.mark.parametrize("path", [MODEL, WITH_C], ids=["first", "45234f4"])
def test_it_gives_the_answers_that_eager_gave(path):
    if sys.platform == "win32":
        with pytest.raises(sw.Error, match=r"run only on Linux\. Export it again"):
            sw.load(path)
        return
    model, (image, label) = sw.load(path), INPUTS
    assert_close(model(image, label=label)[1], [answers()])
    assert np.isnan(model(image * np.nan, label)[1]).all()
    with pytest.raises(IndexError):
        model(image, label + 1)


@needs_kernels
@pytest.mark.parametrize("batch", [1, 3])
def test_version_2_gives_them_at_any_batch(batch):
    assert info.gather_saved(str(OPEN))["file_version"] == 2
    assert_close(sw.load(OPEN)(*(x[:batch] for x in INPUTS))[1], [answers()[:batch]])


@needs_kernels
def test_it_is_described_and_explained():
    facts = info.gather_saved(str(MODEL))
    assert (facts["file_version"], facts["targets"]) == (1, {"x86_64": ["avx2"], "aarch64": ["neon"]})
    assert "'image' float32[N, 32, 24, 24], 'label' int64[N] -> 'features'" in info.describe_saved(facts)
    assert "convolution + batch_norm + relu" in str(sw.explain(MODEL))


@needs_kernels
@pytest.mark.parametrize("architecture", ["x86_64", "aarch64"])
def test_its_c_object_builds_with_todays_example_and_answers(tmp_path, architecture):
    command = build_c(shutil.copytree(WITH_C.parent, tmp_path / "net"), architecture)
    _, logits = run_c(command, WITH_C, INPUTS, like=[INPUTS[0], answers()])
    assert_close(logits, [answers()])


def test_its_code_for_aarch64_runs_as_the_format_says(tmp_path):
    compiler, runner = tools("aarch64")
    with SavedFile(str(MODEL)) as file:
        code, entry = file.part("code.aarch64"), file.description["architectures"]["aarch64"]
    source = LOADER.format(
        declarations="\n".join(f'extern char c_{name}[] __asm__("{name}");' for name in entry["imports"]),
        imports=", ".join(f"c_{name}" for name in entry["imports"]),
        size=len(code),
        tensors=file.start,
        **entry["entries"],
    )
    subprocess.run(
        [*compiler, "-xc", "-", "-lm", "-pthread", "-o", tmp_path / "load"], input=source.encode(), check=True
    )
    given = code + INPUTS[0].tobytes()
    logits = subprocess.check_output([*runner, tmp_path / "load", MODEL], input=given)
    assert_close(np.frombuffer(logits, np.float32).reshape(3, 3), [answers()])


if __name__ == "__main__":
    OPEN.touch(exist_ok=False)
    shapes = [{0: torch.export.Dim("batch")}] * 2
    sw.export(seeded(Net), INPUTS, OPEN, dynamic_shapes=shapes, targets=["avx2", "neon"], threads=2)
