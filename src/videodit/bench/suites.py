"""The suites by name. Each gives its results one at a time, and prints them."""

from collections.abc import Iterator, Sequence

from videodit.bench import attention, block, data, quantizer, startup, step
from videodit.bench.results import Result, print_result
from videodit.core.device import Compute


def run_suite(name: str, compute: Compute, tokens: Sequence[int], rounds: int) -> Iterator[Result]:
    if name == "data":
        data.print_result(found := data.bench_data(data.REAL_SIZES, rounds))
        yield found
        return
    for found in _results(name, compute, tokens, rounds):
        print_result(found)
        yield found


def _results(name: str, compute: Compute, tokens: Sequence[int], rounds: int) -> Iterator[Result]:
    size = block.WAN_1_3B
    match name:
        case "qat":
            yield from (block.bench_block(size, compute, n, rounds) for n in tokens)
        case "nvfp4":
            yield from (block.bench_block(size, compute, n, rounds, [block.QAT]) for n in tokens)
        case "attention":
            yield from (attention.bench_attention(size, compute, n, rounds) for n in tokens)
        case "quantizer":
            yield quantizer.bench_quantizer(size, compute, rounds)
        case "step":
            yield step.bench_nano_step(compute, rounds)
            yield from (step.bench_block_step(size, compute, n, rounds) for n in tokens)
        case "model" | "tuned":
            yield step.bench_model(size, compute, rounds, tuned=name == "tuned")
        case "startup":
            yield startup.bench_startup(rounds)
