"""U0-4B's tensors, as we expect them, against the hub's listing of revision c1a4e9c.

The listing gives each shard's size, and the git hash of the index, which holds every tensor's name.
"""

import hashlib
import json
import math

from emu_gen.checkpoint import layout
from emu_gen.families.catalog import known_model
from tests.checkpoint.damage import FIRST, SECOND
from tests.checkpoints import read_data

SHARD_BYTES = {FIRST: 5_336_406_336, SECOND: 4_827_825_824}
TENSORS_IN_FIRST = 216
INDEX_BLOB = "f21d48e0b187004a7a38f89445f195ca0b2f2b12"

SHAPES = {
    name: shape for name, (shape, _) in layout.released_tensors(known_model("u0-4b").config).items()
}
# The manifest gives only the order in which the makers' code saves them.
ORDER = list(read_data("family/u0-4b-full-size.json")["model"]["tensors"])
SHARD_OF = {name: FIRST if ORDER.index(name) < TENSORS_IN_FIRST else SECOND for name in SHAPES}


def file_bytes(names):
    """The size of a safetensors file that holds these tensors in bfloat16."""
    header, end = {"__metadata__": {"format": "pt"}}, 0
    for name in sorted(names):
        start, end = end, end + 2 * math.prod(SHAPES[name])
        header[name] = {"dtype": "BF16", "shape": SHAPES[name], "data_offsets": [start, end]}
    length = len(json.dumps(header, separators=(",", ":")))
    return 8 + length + -length % 8 + end


def test_the_shards_have_the_listed_sizes():
    for shard, size in SHARD_BYTES.items():
        assert file_bytes(name for name in SHAPES if SHARD_OF[name] == shard) == size


def test_the_index_has_the_listed_hash():
    index = {
        "metadata": {"total_size": 2 * sum(map(math.prod, SHAPES.values()))},
        "weight_map": {name: SHARD_OF[name] for name in sorted(SHAPES, key=ORDER.index)},
    }
    content = f"{json.dumps(index, indent=2)}\n".encode()
    assert hashlib.sha1(b"blob %d\0%s" % (len(content), content)).hexdigest() == INDEX_BLOB
