"""Arguments and options that several commands take."""

import re
from pathlib import Path
from typing import Annotated, Literal

import typer

from stridewise.errors import ArgumentError

MODEL_HELP = (
    "A timm name; a Hugging Face encoder's OWNER/NAME or folder; or package.module:factory, where factory() returns "
    "a module or (module, example inputs); or a file: .pt2, .onnx or a saved model."
)

Model = Annotated[str, typer.Argument(help=MODEL_HELP, show_default=False)]
Models = Annotated[list[str], typer.Argument(metavar="MODEL...", help=MODEL_HELP, show_default=False)]
Batch = Annotated[int | None, typer.Option("--batch", "-b", min=1, help="Batch size.", show_default="1")]
Batches = Annotated[
    list[int] | None, typer.Option("--batch", "-b", min=1, help="Batch size; repeat for several.", show_default="1")
]
Size = Annotated[str | None, typer.Option(metavar="N|HxW", help="Image size.", show_default="the model's own, or 224")]
Shape = Annotated[
    str | None, typer.Option(metavar="CxHxW", help="Shape of one sample, of any rank, in place of --size.")
]
SequenceLength = Annotated[
    int | None,
    typer.Option(
        "--sequence-length",
        "--seq-len",
        min=1,
        help="Tokens, frames or samples, for a Hugging Face text or speech encoder.",
        show_default="128 tokens",
    ),
]
Dims = Annotated[
    list[str] | None,
    typer.Option(metavar="NAME=SIZE|LOW:HIGH", help="A size or a range for an open dimension; repeat for others."),
]
DType = Annotated[
    Literal["float32", "bfloat16", "float16", "float64", "int8"],
    typer.Option(metavar="TYPE", help="float32, bfloat16, float16 or float64; or int8, which quantises the model."),
]
Precision = Annotated[
    Literal["highest", "high"] | None,
    typer.Option(
        metavar="LEVEL",
        help="highest; or high, which lets stridewise multiply float32 only as exactly as TF32 does.",
        show_default="highest",
    ),
]
Autocast = Annotated[
    bool, typer.Option("--autocast", help="Keep the weights in float32, and compute in --dtype under torch.autocast.")
]
Keep = Annotated[
    Path | None,
    typer.Option(metavar="FOLDER", help="Keep exported and quantised models here, for later runs to reuse."),
]
Train = Annotated[bool, typer.Option("--train", help="A forward and backward step, in place of inference.")]
Device = Annotated[str, typer.Option(help="cpu, cuda or cuda:N.")]
ChannelsLast = Annotated[bool, typer.Option("--channels-last", help="Give stridewise a channels-last model and input.")]
Pretrained = Annotated[bool, typer.Option("--pretrained", help="Use trained weights, downloading them if need be.")]
Image = Annotated[Path | None, typer.Option(exists=True, dir_okay=False, help="A photograph to use as the input.")]
Threads = Annotated[int | None, typer.Option("--threads", "-t", min=1, help="CPU threads.", show_default="the cores")]
Tune = Annotated[bool, typer.Option("--tune", help="Measure the candidates for each step, and store the winners.")]
Fallback = Annotated[bool, typer.Option(help="Let ATen run what stridewise has no kernel for.")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON in place of text.")]


def sample_shape(size: str | None, shape: str | None) -> tuple[int, ...] | None:
    """The shape of one sample that `--size` or `--shape` asks for, or None for the model's own."""
    if size is not None and shape is not None:
        raise ArgumentError("give either --size or --shape, not both")
    if shape is not None:
        return _parse_sizes("--shape", shape, "3x224x224")
    if size is None:
        return None
    sizes = _parse_sizes("--size", size, "224 or 480x640")
    if len(sizes) > 2:
        raise ArgumentError(f"--size takes a height and a width at most, but got {size!r}; use --shape for other ranks")
    return 3, sizes[0], sizes[-1]


def _parse_sizes(option: str, text: str, example: str) -> tuple[int, ...]:
    if not re.fullmatch(r"[1-9]\d*([x,][1-9]\d*)*", text):
        raise ArgumentError(f"{option} expects positive sizes such as {example}, but got {text!r}")
    return tuple(int(part) for part in re.split("[x,]", text))
