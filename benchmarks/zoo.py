"""The conv nets that are timed and checked: five headline models, then one of each other family.

From the repository's root, any is a MODEL: `stridewise bench benchmarks.zoo:unet --against eager`.
"""

import itertools

import torch
import torchvision
from torch import Tensor, nn

HEADLINE = ("resnet18", "resnet50", "convnext_tiny", "mobilenetv2_100", "efficientnet_b0")
CLASSIFIERS = (
    "vgg11_bn",
    "resnext50_32x4d",
    "res2net50_26w_4s",
    "resnest14d",
    "seresnet50",
    "densenet121",
    "regnety_016",
    "mobilenetv3_large_100",
    "mobilenetv4_conv_small",
    "tf_efficientnetv2_b0",
    "ghostnet_100",
    "mixnet_s",
    "repvgg_a0",
    "inception_v3",
    "xception41",
    "dla34",
    "dpn68",
    "cspdarknet53",
    "ese_vovnet19b_dw",
    "hrnet_w18_small",
    "nf_regnet_b1",
    "convnextv2_atto",
    "torchvision.models:alexnet",
    "torchvision.models:squeezenet1_1",
    "torchvision.models:shufflenet_v2_x1_0",
)
SEGMENTERS = (
    "torchvision.models.segmentation:fcn_resnet50",
    "torchvision.models.segmentation:deeplabv3_mobilenet_v3_large",
    "torchvision.models.segmentation:lraspp_mobilenet_v3_large",
)
DETECTORS = tuple(f"benchmarks.zoo:{name}" for name in ("retinanet", "fcos", "ssdlite", "faster_rcnn_proposals"))
OTHERS = tuple(f"benchmarks.zoo:{name}" for name in ("r3d_18", "unet", "speech_encoder"))
Example = tuple[nn.Module, Tensor]


class RawDetector(nn.Module):
    """A detector up to its dense predictions.

    Random weights score all boxes nearly alike, so which of them survive suppression turns on rounding, and could not
    be compared.
    """

    def __init__(self, backbone: nn.Module, head: nn.Module) -> None:
        super().__init__()
        self.backbone, self.head = backbone, head

    def forward(self, images: Tensor) -> object:
        return self.head(list(self.backbone(images).values()))


def _detector(name: str, head: str = "head") -> Example:
    model = torchvision.models.get_model(name, weights_backbone=None)
    return RawDetector(model.backbone, model.get_submodule(head)), torch.randn(1, 3, 320, 320)


def retinanet() -> Example:
    return _detector("retinanet_resnet50_fpn")


def fcos() -> Example:
    return _detector("fcos_resnet50_fpn")


def ssdlite() -> Example:
    return _detector("ssdlite320_mobilenet_v3_large")


def faster_rcnn_proposals() -> Example:
    return _detector("fasterrcnn_mobilenet_v3_large_fpn", "rpn.head")


def _double_conv(inputs: int, outputs: int) -> nn.Module:
    return nn.Sequential(
        *(nn.Conv2d(inputs, outputs, 3, padding=1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU()),
        *(nn.Conv2d(outputs, outputs, 3, padding=1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU()),
    )


class UNet(nn.Module):
    """Max pools on the way down; transposed convolutions and skip connections on the way up."""

    def __init__(self, widths: tuple[int, ...] = (32, 64, 128, 256, 512), classes: int = 2) -> None:
        super().__init__()
        self.down = nn.ModuleList(itertools.starmap(_double_conv, itertools.pairwise((3, *widths))))
        steps = list(itertools.pairwise(reversed(widths)))
        self.up = nn.ModuleList(nn.ConvTranspose2d(wide, narrow, 2, stride=2) for wide, narrow in steps)
        self.merge = nn.ModuleList(_double_conv(2 * narrow, narrow) for _, narrow in steps)
        self.pool, self.head = nn.MaxPool2d(2), nn.Conv2d(widths[0], classes, 1)

    def forward(self, x: Tensor) -> Tensor:
        skips = [self.down[0](x)]
        for block in self.down[1:]:
            skips.append(block(self.pool(skips[-1])))
        x = skips.pop()
        for up, merge in zip(self.up, self.merge, strict=True):
            x = merge(torch.cat([skips.pop(), up(x)], 1))
        return self.head(x)


class SpeechEncoder(nn.Module):
    """wav2vec 2.0 Base up to its transformer: the feature encoder, the projection and the positional convolution."""

    def __init__(self, width: int = 512, hidden: int = 768) -> None:
        super().__init__()
        layers = [nn.Conv1d(1, width, 10, 5, bias=False), nn.GroupNorm(width, width), nn.GELU()]
        for taps in (3, 3, 3, 3, 2, 2):
            layers += [nn.Conv1d(width, width, taps, 2, bias=False), nn.GELU()]
        self.features = nn.Sequential(*layers)
        self.project = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, hidden))
        position = nn.Conv1d(hidden, hidden, 128, padding=64, groups=16)
        self.position, self.norm = nn.utils.parametrizations.weight_norm(position, dim=2), nn.LayerNorm(hidden)

    def forward(self, audio: Tensor) -> Tensor:
        x = self.project(self.features(audio).transpose(1, 2))
        position = nn.functional.gelu(self.position(x.transpose(1, 2))[..., :-1])
        return self.norm(x + position.transpose(1, 2))


def r3d_18() -> Example:
    return torchvision.models.video.r3d_18(), torch.randn(1, 3, 16, 112, 112)


def unet() -> Example:
    return UNet(), torch.randn(1, 3, 256, 256)


def speech_encoder() -> Example:
    return SpeechEncoder(), torch.randn(1, 1, 80000)  # five seconds at 16 kHz
