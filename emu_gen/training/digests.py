"""Digests of a run's base and of its result, by which a later run tells whether they changed."""

import hashlib
import json
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from emu_gen.checkpoint import vq
from emu_gen.checkpoint.preflight import Checkpoint
from emu_gen.io import files
from emu_gen.io.progress import ProgressBar


def of_shard_starts(checkpoint: Checkpoint) -> str:
    """The start of each shard tells most models apart, and needs no download."""
    digest = hashlib.sha256()
    for shard in checkpoint.shards:
        digest.update(checkpoint.source.read_start(shard, 2**16))
    return digest.hexdigest()


def of_base(checkpoint: Checkpoint) -> dict[str, str]:
    """Downloads the weights and reads them whole, since two fine-tunes may differ in one row."""
    folder = checkpoint.fetch()
    shards = of_files([folder / shard for shard in checkpoint.shards])
    model = json.dumps([checkpoint.raw_config, shards], sort_keys=True)
    return {
        "model": hashlib.sha256(model.encode()).hexdigest(),
        "vq": of_vq(checkpoint),
        "vocabulary": files.digest(checkpoint.vocabulary_file),
    }


def of_vq(checkpoint: Checkpoint) -> str:
    """It covers the encoder, which the codec's own fingerprint does not."""
    return files.digest(checkpoint.fetch_vq() / vq.weight_files(checkpoint.vq_source)[0])


def of_files(paths: Sequence[Path]) -> list[str]:
    with ThreadPoolExecutor(8) as pool:
        digests = pool.map(files.digest, paths)
        return list(ProgressBar(digests, "Hashing", len(paths), leave=False, delay=1, unit="file"))
