"""What checksums add to the time of saving a checkpoint's file."""

from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from safetensors.torch import save_file

from videodit.bench.block import BlockSize, new_block
from videodit.bench.results import Result, at_most, result
from videodit.bench.timing import race
from videodit.core.device import Compute
from videodit.core.storage import cache_dir, flush
from videodit.core.tensor_files import save_tensors

_WITHOUT, _WITH = "safetensors' own", "with checksums"


def bench_save(size: BlockSize, rounds: int) -> Result:
    """Time writing and flushing a block's weights and moments, on the disk of the cache."""
    cpu = Compute(torch.device("cpu"), torch.float32)
    weights = new_block(size).state_dict()
    tensors = {f"{name}.{n}": torch.randn_like(w) for name, w in weights.items() for n in range(3)}
    with TemporaryDirectory(dir=cache_dir("")) as folder:
        path = Path(folder, "block.safetensors")

        def save(name: str) -> None:
            if name == _WITH:
                save_tensors(path, tensors.items())
            else:
                save_file(tensors, path)
            flush(path)
            path.unlink()

        steps = race({_WITHOUT: lambda: save(_WITHOUT), _WITH: lambda: save(_WITH)}, cpu, rounds)
    mib = sum(tensor.nbytes for tensor in tensors.values()) / 2**20
    targets = [at_most("a save with checksums over one without", steps[_WITH]["ratio"], 1.05)]
    return result("save", f"Saving {mib:,.0f} MiB of {size.name}", cpu, steps, targets)
