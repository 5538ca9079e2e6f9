"""Trains the demo's VQ network on the designed codes: the encoder and the decoder, one by one."""

from collections.abc import Iterator
from random import Random

import numpy as np
import torch
import torch.nn.functional as F
from PIL import ImageFilter
from torch import Tensor, nn

from emu_gen.demo.prompts import THINGS
from emu_gen.demo.scenes import COLOURS, KINDS, RELATIONS, Scene, Size, lay_out, render, scatter
from emu_gen.demo.train.codes import Codes
from emu_gen.demo.train.examples import OBLONGS, SQUARE
from emu_gen.demo.train.muon import Muon
from vq_decoder.blocks import Attention, Residual
from vq_decoder.config import VQConfig
from vq_decoder.model import VQModel, from_pixels

WIDTH = 64


def build(codes: Codes) -> VQModel:
    config = VQConfig(
        codebook_size=codes.size,
        embed_dim=WIDTH,
        z_channels=WIDTH,
        ch=32,
        ch_mult=(1, 1, 1, 2, 2),
        num_res_blocks=1,
        attn_resolutions=(),
        resolution=SQUARE[0],
    )
    model = VQModel(config)
    model.quantize.embedding.weight = nn.Parameter(_codebook(codes), requires_grad=False)
    for module in model.modules():  # every block starts as the identity
        if isinstance(module, Residual | Attention):
            last = module.conv2 if isinstance(module, Residual) else module.proj_out
            for parameter in last.parameters():
                nn.init.zeros_(parameter)
    return model


def train_encoder(model: VQModel, codes: Codes, steps: int) -> Iterator[dict[str, float]]:
    """Learns to name each cell's code, in pictures as untidy as users' are."""
    random = Random(1)
    network = _trained_part([*model.encoder.layers(), model.quant_conv], model.encoder.down[:2])
    optimiser = _optimiser(network)
    for step in range(steps):
        size = random.choice(OBLONGS) if random.random() < 0.2 else SQUARE
        scenes = [_some_scene(size, random, on_lattice=0.2) for _ in range(6)]
        pixels = torch.stack([_untidy(scene, size, random) for scene in scenes])
        latents = network(pixels.contiguous(memory_format=torch.channels_last))
        logits = latents.permute(0, 2, 3, 1).flatten(0, 2) @ model.quantize.embedding.weight.T
        loss = F.cross_entropy(logits, _encode(codes, scenes, size).flatten())
        loss.backward()
        optimiser.step(step, steps)
        yield {"encoder": loss.item()}


def train_decoder(model: VQModel, codes: Codes, steps: int) -> Iterator[dict[str, float]]:
    random = Random(2)
    layers = [model.post_quant_conv, *model.decoder.layers()]
    network = _trained_part(layers, model.decoder.up[:2])
    optimiser = _optimiser(network)
    for step in range(steps):
        # GroupNorm's statistics span the picture, so the decoder has to meet emptier ones too.
        size, count = random.choices([(SQUARE, 4), ((256, 256), 1)], (15, 1))[0]
        if random.random() < 0.15:
            size, count = random.choice(OBLONGS), 4
        scenes = [_some_scene(size, random, on_lattice=0.5) for _ in range(count)]
        pictures = [np.asarray(render(scene, size)) for scene in scenes]
        wanted = from_pixels(torch.tensor(np.stack(pictures)))
        drawn = network(model.quantize(_encode(codes, scenes, size)))
        # Pixels are clamped, so aiming past white costs nothing and keeps the background pure.
        error = torch.where(wanted == 1, (drawn - 1.1).clamp(max=0), drawn - wanted)
        loss = F.smooth_l1_loss(error, torch.zeros_like(error), beta=0.1)
        loss.backward()
        optimiser.step(step, steps)
        yield {"decoder": loss.item()}


def _codebook(codes: Codes) -> Tensor:
    """[codes, WIDTH]: the colour and the kind, one-hot, then the patch's principal components.

    Patches are centred on half coverage, so all have about the same length, and the largest dot
    product then picks the most similar one.
    """
    patches = torch.tensor(codes.patches) - 0.5
    axes = torch.linalg.svd(patches, full_matrices=False).Vh[: WIDTH - len(COLOURS) - len(KINDS)]
    colours = F.one_hot(torch.tensor(codes.colour_of))
    kinds = F.one_hot(torch.tensor(codes.kinds[codes.patch_of]))
    looks = torch.cat([torch.full_like(patches[:1], -0.5), patches[codes.patch_of]]) @ axes.T
    names = F.pad(torch.cat([colours, kinds], 1), (0, 0, 1, 0))  # white has neither
    return torch.cat([2.0 * names, looks / 2], 1)


def _trained_part(layers: list[nn.Module], finest_levels: nn.Module) -> nn.Module:
    """Leaves out the finest levels' blocks, which are most of the cost and stay identities."""
    idle = [module for module in finest_levels.modules() if isinstance(module, Residual)]
    return nn.Sequential(*(layer for layer in layers if layer not in idle))


def _optimiser(network: nn.Module) -> Muon:
    kernels = [p for p in network.parameters() if p.ndim == 4 and min(p.shape[:2]) > 3]
    return Muon(kernels, network.parameters(), rate=0.02)


def _some_scene(size: Size, random: Random, on_lattice: float) -> Scene:
    things = random.choices(THINGS, k=random.choices((0, 1, 2), (1, 7, 17))[0])
    if not things:
        return ()
    if random.random() < on_lattice:
        return lay_out(things, random.choice(RELATIONS), size, random)
    return scatter(things, size, random)


def _encode(codes: Codes, scenes: list[Scene], size: Size) -> Tensor:
    return torch.tensor(np.stack([codes.encode(scene, size) for scene in scenes]))


def _untidy(scene: Scene, size: Size, random: Random) -> Tensor:
    """[3, H, W]: other shades, and at times soft edges, off-white paper or grain."""
    picture = render(scene, size, random if random.random() < 0.85 else None)
    if random.random() < 0.25:
        picture = picture.filter(ImageFilter.GaussianBlur(random.uniform(0.3, 1)))
    pixels = from_pixels(torch.tensor(np.array(picture))[None])[0]
    if random.random() < 0.2:
        pixels = (pixels + 1) * (1 - 0.07 * torch.rand(3, 1, 1)) - 1
    if random.random() < 0.15:
        pixels = (pixels + 0.05 * random.random() * torch.randn_like(pixels)).clamp(-1, 1)
    return pixels
