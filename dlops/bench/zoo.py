"""Public models at their usual sizes, with random weights."""

import importlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import nn

_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


def _call(model: Any, *inputs: torch.Tensor) -> Any:
    return model(*inputs)


@dataclass(frozen=True)
class Model:
    package: str  # that defines it
    make: Callable[[Any], nn.Module]  # from that package
    shapes: tuple[tuple[int, ...], ...]  # of its inputs
    run: Callable[..., torch.Tensor] = _call  # (module, *inputs)

    def build(
        self, device: torch.device, dtype: torch.dtype
    ) -> tuple[nn.Module, list[torch.Tensor]]:
        """The module, ready for inference, and its inputs."""
        package = importlib.import_module(self.package)
        with device:
            module = self.make(package).eval().requires_grad_(False).type(dtype)
            return module, [torch.randn(shape, dtype=dtype) for shape in self.shapes]


def to_channels_last(module: nn.Module, inputs: list[torch.Tensor]) -> list[torch.Tensor]:
    """Changes the module in place. `Module.to` cannot, where it has both 2D and 3D convs."""

    def reordered(x: torch.Tensor) -> torch.Tensor:
        return x.to(memory_format=_CHANNELS_LAST.get(x.ndim, torch.preserve_format))

    for parameter in module.parameters():
        parameter.data = reordered(parameter.data)
    return list(map(reordered, inputs))


class _DenseBlock(nn.Module):
    """ESRGAN's: five convs, each on all the maps so far."""

    def __init__(self, width: int = 64, growth: int = 32) -> None:
        super().__init__()
        self.growing = nn.ModuleList(
            nn.Conv2d(width + i * growth, growth, 3, padding=1) for i in range(4)
        )
        self.last = nn.Conv2d(width + 4 * growth, width, 3, padding=1)

    def forward(self, x: torch.Tensor) -> Any:
        maps = [x]
        for conv in self.growing:
            maps.append(nn.functional.leaky_relu(conv(torch.cat(maps, 1)), 0.2))
        return x + 0.2 * self.last(torch.cat(maps, 1))


def _esrgan(_: Any) -> nn.Module:
    blocks = [_DenseBlock() for _ in range(12)]
    return nn.Sequential(nn.Conv2d(3, 64, 3, padding=1), *blocks, nn.Conv2d(64, 3, 3, padding=1))


def _two_convs(inputs: int, width: int, stride: int) -> nn.Module:
    layers: list[nn.Module] = []
    for conv in (nn.Conv3d(inputs, width, 3, stride, 1), nn.Conv3d(width, width, 3, 1, 1)):
        layers += conv, nn.InstanceNorm3d(width, affine=True), nn.LeakyReLU(inplace=True)
    return nn.Sequential(*layers)


class _UNetLevel(nn.Module):
    """nnU-Net from one resolution down."""

    def __init__(self, inputs: int, widths: tuple[int, ...], stride: int) -> None:
        super().__init__()
        width, *deeper = widths
        self.down = _two_convs(inputs, width, stride)
        self.below = None
        if deeper:
            level = _UNetLevel(width, tuple(deeper), 2)
            self.below = nn.Sequential(level, nn.ConvTranspose3d(deeper[0], width, 2, 2))
            self.up = _two_convs(2 * width, width, 1)

    def forward(self, x: torch.Tensor) -> Any:
        x = self.down(x)
        return x if self.below is None else self.up(torch.cat([self.below(x), x], 1))


def _unet3d(_: Any) -> nn.Module:
    return nn.Sequential(_UNetLevel(1, (32, 64, 128, 256, 320), 1), nn.Conv3d(32, 3, 1))


def _classifier(name: str, batch: int = 64) -> Model:
    return Model("timm", lambda timm: timm.create_model(name), ((batch, 3, 224, 224),))


def _diffusers(name: str, package: Any, **config: Any) -> Any:
    return getattr(package, name)(**config)


def _decoder(make: Callable[[Any], nn.Module], *latent: int) -> Model:
    return Model("diffusers", make, (latent,), lambda vae, z: vae.decode(z).sample)


def _encoder(make: Callable[[Any], nn.Module], *pixels: int) -> Model:
    return Model("diffusers", make, (pixels,), lambda vae, x: vae.encode(x).latent_dist.mean)


_FLUX = partial(
    _diffusers,
    "AutoencoderKL",
    down_block_types=("DownEncoderBlock2D",) * 4,
    up_block_types=("UpDecoderBlock2D",) * 4,
    block_out_channels=(128, 256, 512, 512),
    layers_per_block=2,
    latent_channels=16,
)
_WAN21 = partial(_diffusers, "AutoencoderKLWan")
_WAN22 = partial(
    _WAN21,
    base_dim=160,
    decoder_base_dim=256,
    z_dim=48,
    is_residual=True,
    in_channels=12,
    out_channels=12,
    patch_size=2,
    scale_factor_spatial=16,
    latents_mean=[0.0] * 48,
    latents_std=[1.0] * 48,
)

MODELS = {
    "resnet50": _classifier("resnet50"),
    "resnet50_batch1": _classifier("resnet50", batch=1),
    "convnext_tiny": _classifier("convnext_tiny"),
    "efficientnet_b0": _classifier("efficientnet_b0"),
    "mobilenetv4": _classifier("mobilenetv4_conv_medium"),
    "flux_decode": _decoder(_FLUX, 1, 16, 128, 128),
    "flux_encode": _encoder(_FLUX, 1, 3, 1024, 1024),
    "wan21_decode": _decoder(_WAN21, 1, 16, 5, 60, 104),
    "wan21_encode": _encoder(_WAN21, 1, 3, 17, 480, 832),
    "wan22_decode": _decoder(_WAN22, 1, 48, 3, 44, 80),
    "qwen_decode": _decoder(partial(_diffusers, "AutoencoderKLQwenImage"), 1, 16, 1, 128, 128),
    "hunyuan_decode": _decoder(partial(_diffusers, "AutoencoderKLHunyuanVideo"), 1, 16, 3, 40, 64),
    "ltx_decode": _decoder(partial(_diffusers, "AutoencoderKLLTXVideo"), 1, 128, 4, 16, 24),
    "hifigan": Model(
        "transformers", lambda hf: hf.SpeechT5HifiGan(hf.SpeechT5HifiGanConfig()), ((8, 800, 80),)
    ),
    "sd15_unet": Model(
        "diffusers",
        partial(_diffusers, "UNet2DConditionModel", cross_attention_dim=768),
        ((2, 4, 64, 64), (2, 77, 768)),
        lambda unet, x, text: unet(x, torch.ones(1, device=x.device), text).sample,
    ),
    "esrgan": Model("torch", _esrgan, ((1, 3, 512, 512),)),
    "unet3d": Model("torch", _unet3d, ((2, 1, 128, 128, 128),)),
}
VAES = [name for name in MODELS if name.endswith(("_decode", "_encode"))]
