"""The table of codes, and the search through it."""

import torch
from einops import rearrange
from torch import Tensor, nn

# Scores held at once: 64 MiB, where all of them would take 2 GiB for a 64x64 grid.
SCORES_AT_ONCE = 2**24


class Codebook(nn.Module):
    def __init__(self, size: int, width: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding.from_pretrained(torch.empty(size, width), freeze=False)
        # Drawing normal numbers on the meta device imports the compiler, which takes seconds.
        if not self.embedding.weight.is_meta:
            self.embedding.reset_parameters()

    @torch.no_grad()
    def search(self, latents: Tensor) -> Tensor:
        """[B, C, rows, columns] -> [B, rows, columns]

        A code is the row with the largest dot product, not the nearest row.
        """
        table = self.embedding.weight
        vectors = rearrange(latents, "b c h w -> (b h w) c")
        chunks = vectors.split(max(1, SCORES_AT_ONCE // len(table)))
        codes = torch.cat([(chunk @ table.T).argmax(1) for chunk in chunks])
        return codes.view(latents.shape[0], *latents.shape[2:])

    def forward(self, codes: Tensor) -> Tensor:
        """[B, rows, columns] -> [B, C, rows, columns]"""
        return self.embedding(codes).permute(0, 3, 1, 2)
