"""The share of the model that each rank of a tensor-parallel group holds."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass

from emu_gen.errors import OptionError
from emu_gen.model.config import HEAD_ROWS, ModelConfig
from emu_gen.model.lowbit.formats import stored_shapes
from emu_gen.model.placement import either

SPLIT_BY_INPUTS = ("out", "down")  # the other matrices are split by outputs


@dataclass(frozen=True)
class ShardConfig(ModelConfig):
    """`heads`, `kv_heads` and `feed_forward` count one rank's, so shapes and sizes follow."""

    ranks: int = 1

    def head_shapes(self) -> dict[str, tuple[int, int]]:
        step = HEAD_ROWS * self.ranks
        return {
            name: ((rows + -rows % step) // self.ranks, width)
            for name, (rows, width) in super().head_shapes().items()
        }


def shard_config(config: ModelConfig, ranks: int) -> ModelConfig:
    if ranks == 1:
        return config
    shares = {
        name: getattr(config, name) // ranks for name in ("heads", "kv_heads", "feed_forward")
    }
    return ShardConfig(**asdict(config) | shares, ranks=ranks)


def possible_ranks(config: ModelConfig, scheme: str | None = None) -> list[int]:
    return [n for n in range(1, config.kv_heads + 1) if not any(_obstacles(config, n, scheme))]


def check_ranks(
    config: ModelConfig, ranks: int, scheme: str | None = None, cards: int | None = None
) -> None:
    """`cards` caps the values that the refusal offers."""
    for obstacle in _obstacles(config, ranks, scheme):
        choices = either(n for n in possible_ranks(config, scheme) if n <= (cards or n))
        raise OptionError("tensor_parallel", f"{obstacle}. Use {choices}.")


def _obstacles(config: ModelConfig, ranks: int, scheme: str | None) -> Iterator[str]:
    counts = {
        "key/value heads": config.kv_heads,
        "feed-forward columns": config.feed_forward,
        "embedding columns": config.width,
    }
    for name, count in counts.items():
        if count % ranks:
            yield f"{ranks} does not divide the model's {count} {name}"
    if scheme is not None and ranks > 1:
        for shape in shard_config(config, ranks).layer_shapes().values():
            try:
                stored_shapes(shape, scheme)
            except OptionError:
                yield f"{ranks} makes slices of {shape[0]}×{shape[1]}, which {scheme} cannot store"
