"""Ways to run the blocks that change speed and memory, and not the result."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from lightning.pytorch import Callback
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode
from torch.utils.flop_counter import FlopCounterMode

from tests.support import ltx2
from tests.support.layouts import assert_same_training, layouts
from tests.support.runs import QAT, SMALL, callback, exported_weights, series, train
from tests.support.tiers import tiers
from tests.support.videos import write_clips
from videodit import UserError
from videodit.models.blocks import wrap

MODE = "trainer.activation_checkpointing"
MODES = {
    "full": [f"{MODE}=full"],
    "attention": [f"{MODE}=attention"],
    "matmul": [f"{MODE}=matmul"],
    "offload": [f"{MODE}=offload"],
    "custom": [
        f"{MODE}=custom",
        "trainer.keep_activations=[attention,to_q]",
        "trainer.offload_activations=[input,ffn]",
    ],
}
PRECISIONS = ("bf16", "nvfp4_attn_qat", "attn_qat", "fp8", "mxfp4", "int8_qat")
BRIEF = ["trainer.max_steps=2", "validation.every=0", "checkpoint.every=0"]


class Products(Callback):
    """Counts the matrix products and attention calls of the first step."""

    def on_train_batch_start(self, trainer, module, batch, index):
        self.counter = torch.profiler.profile().__enter__()

    def on_train_batch_end(self, trainer, module, outputs, batch, index):
        self.counter.__exit__(None, None, None)
        leaves = [e.name for e in self.counter.events() if not _holds_its_like(e)]
        Products.found = (
            leaves.count("aten::addmm"),
            leaves.count("aten::_scaled_dot_product_flash_attention_for_cpu"),
        )


def _holds_its_like(event):
    """A dispatch mode shows as an event around the real one, or around nothing if it replays."""
    return any(child.name == "PythonDispatchMode" for child in event.cpu_children)


@pytest.mark.parametrize(
    "settings",
    tiers(
        quick=["precision=nvfp4_qat precision.start=0 model.ffn_dropout=0.2"],
        ci=[
            "precision.compute_dtype=bf16",
            "precision=nvfp4_attn_qat precision.start=0 adapter=lora",
        ],
        long=["precision=fp8 precision.start=0", "precision=mxfp4 precision.start=0"],
    ),
)
def test_every_kind_of_checkpointing_gives_the_same_bits(shared, settings):
    base = [*shared, *BRIEF, *settings.split(), "data.global_batch_size=1"]
    train("none", base=base)
    for name, mode in MODES.items():
        train(name, *mode, base=base)
        assert series(name, "train/grad_norm") == series("none", "train/grad_norm"), name
        assert exported_weights(f"{name}/export").equal(exported_weights("none/export")), name


def test_what_is_kept_is_not_computed_again():
    counts = {}
    for name in ("none", "full", "attention", "matmul", "custom"):
        settings = [*MODES.get(name, []), "trainer.max_steps=1", "precision=fp32"]
        train(name, *settings, "callbacks.export=null", callback(Products))
        counts[name] = Products.found
    (linears, attentions), blocks = counts["none"], 2
    assert counts["full"] == (linears + 10 * blocks, 2 * attentions)
    assert counts["attention"] == (linears + 10 * blocks, attentions)
    assert counts["matmul"] == (linears, 2 * attentions)
    assert counts["custom"] == (linears + 6 * blocks, attentions)  # two to_q, and the FFN's two


@pytest.mark.parametrize("layout", layouts(ci="ulysses zero3", long="fsdp ring tensor ddp"))
def test_kept_and_offloaded_activations_under_sharding(shared, one_process, layout):
    train("run", *layout, *MODES["custom"], base=shared)
    assert_same_training("run", one_process)


@pytest.mark.ci
def test_ltx2_keeps_and_offloads_with_the_same_result():
    base = ["model=ltx2", *ltx2.SHORT, *BRIEF, "model.layers=2", "trainer.max_steps=3", *QAT]
    train("none", base=base)
    for name in ("attention", "offload"):
        train(name, *MODES[name], base=base)
        assert series(name, "train/grad_norm") == series("none", "train/grad_norm")


@pytest.mark.parametrize(
    "settings",
    [
        ["trainer.offload_weights=blocks", *MODES["attention"]],
        ["trainer.offload_weights=idle_expert", "model.variant=nano-a14b", "method.shift=7"],
    ],
    ids=["blocks", "idle_expert"],
)
def test_offloaded_weights_give_the_same_bits(settings):
    base = [*SMALL, *QAT, "adapter=lora", "validation.every=6"]
    train("plain", *settings[1:], base=base)
    train("run", *settings, base=base)
    assert series("run") == series("plain")
    assert series("run", "val/ms_ssim") == series("plain", "val/ms_ssim")


class Graphs(Callback):
    def on_train_batch_end(self, trainer, module, outputs, batch, index):
        Graphs.after[module.step] = len(Graphs.made)


@pytest.fixture
def graphs(monkeypatch):
    """Compiles with the tracing alone, and counts the graphs after each step."""

    def backend(graph, inputs):
        Graphs.made.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    Graphs.made, Graphs.after = [], {}
    monkeypatch.setattr(wrap, "BACKEND", backend)
    torch.compiler.reset()
    return Graphs.after


@pytest.mark.ci
def test_blocks_share_one_graph_for_each_bucket_and_never_compile_again(graphs, tmp_path):
    clips = write_clips(tmp_path / "clips", 2)
    write_clips(clips, 2, "still", frames=1)
    base = [
        *SMALL,
        *QAT,
        f"data.train={clips}",
        "data.buckets.frames=[1]",
        "precision.compute_dtype=fp32",
    ]
    base += ["trainer.max_steps=10", *MODES["attention"]]
    train("eager", base=base)
    train("run", "trainer.compile=true", callback(Graphs), base=base)
    assert graphs[1] == 1
    assert graphs[5] == graphs[10] == 2
    assert series("run") == pytest.approx(series("eager"), rel=1e-3)


@pytest.mark.parametrize(
    "settings",
    tiers(
        ci=["adapter=lora adapter.base=nvfp4 trainer.offload_weights=blocks"],
        long=[
            *(f"precision={name} precision.start=0" for name in PRECISIONS),
            "precision=nvfp4_qat precision.start=0 adapter=lora",
            "task=vace",
            "method=dmd2 method.student_every=1 precision=nvfp4_qat",
        ],
    ),
)
def test_a_compiled_run_has_no_graph_break(graphs, settings):
    base = [*SMALL, *settings.split(), *MODES["full"], "precision.compute_dtype=fp32"]
    train("eager", base=base)
    train("run", "trainer.compile=true", callback(Graphs), base=base)
    assert 0 < graphs[2] == graphs[6]
    assert series("run") == pytest.approx(series("eager"), rel=1e-2)


@pytest.mark.long
def test_a_compiled_ltx2_has_no_graph_break(graphs):
    base = ["model=ltx2", *ltx2.SHORT, *QAT, "model.layers=2", "precision.compute_dtype=fp32"]
    train("eager", base=base)
    train("run", "trainer.compile=true", callback(Graphs), base=base)
    assert 0 < graphs[2] == graphs[4]
    assert series("run") == pytest.approx(series("eager"), rel=1e-2)


class Traced(Callback):
    def __init__(self):
        wrap.BACKEND = "aot_eager"


@pytest.mark.parametrize("layout", layouts(ci="ulysses", long="fsdp ddp tensor zero3"))
def test_compiled_blocks_under_sharding(shared, one_process, layout):
    train("run", *layout, "trainer.compile=true", *MODES["full"], callback(Traced), base=shared)
    assert_same_training("run", one_process, 1e-4)


@pytest.mark.long
def test_a_second_launch_finds_inductors_work_in_the_cache():
    code = (
        "import sys, torch, videodit; videodit.train(videodit.compose(sys.argv[1:]));"
        "print(dict(torch._dynamo.utils.counters['inductor']))"
    )
    environment = {k: v for k, v in os.environ.items() if k != "TORCHINDUCTOR_CACHE_DIR"}
    first, second = (
        subprocess.check_output(
            [sys.executable, "-c", code, *SMALL, *QAT, "trainer.compile=true", f"run.dir={name}"],
            env=environment | {"VIDEODIT_CACHE": str(Path("cache").absolute())},
            text=True,
        ).splitlines()[-1]
        for name in ("first", "second")
    )
    assert "fxgraph_cache_miss" in first
    assert "fxgraph_cache_hit" in second and "fxgraph_cache_miss" not in second
    assert list(Path("cache/compiled").iterdir())
    assert series("first") == series("second")


class Reads(Callback, TorchFunctionMode):
    """What would wait for a GPU, from the start of one step to the start of the next."""

    def __init__(self):
        TorchFunctionMode.__init__(self)
        Reads.found = []

    def on_train_batch_start(self, trainer, module, batch, index):
        if module.step == 2:
            self.__enter__()
        if module.step == 3:
            self.__exit__(None, None, None)

    def __torch_function__(self, function, types, args=(), kwargs=None):
        waits = ("item", "tolist", "cpu", "numpy", "nonzero", "__bool__", "__float__", "__int__")
        if function.__name__ in waits:
            Reads.found.append(function.__name__)
        return function(*args, **(kwargs or {}))


@pytest.mark.parametrize(
    "settings",
    tiers(
        quick=["precision=nvfp4_qat precision.start=0 data.global_batch_size=2 ema.decay=0.9"],
        ci=["task=vace data.caption_dropout=0.5 method.weighting=midpoint optim.max_grad_value=1"],
    ),
)
def test_a_step_reads_from_the_device_once(settings):
    plain = ["checkpoint.every=0", "precision.compute_dtype=fp32", "data.num_workers=1"]
    train("run", *settings.split(), *plain, callback(Reads))
    assert Reads.found == ["tolist"]


class Waits(Callback):
    def on_train_batch_start(self, trainer, module, batch, index):
        torch.cuda.set_sync_debug_mode("warn" if module.step == 2 else "default")


@pytest.mark.gpu
def test_a_step_waits_for_the_gpu_once(recwarn):
    train("run", *QAT, "trainer.accelerator=cuda", "checkpoint.every=0", callback(Waits))
    assert sum("synchronizing" in str(each.message) for each in recwarn) == 1


@pytest.mark.gpu
@pytest.mark.parametrize(
    "settings",
    [
        MODES["custom"],
        ["trainer.attention=cudnn", "trainer.tf32=true"],
        ["trainer.deterministic=true"],
        ["trainer.offload_weights=blocks", *MODES["offload"]],
        ["trainer.compile=true", *MODES["attention"]],
    ],
    ids=lambda settings: settings[0],
)
def test_on_a_gpu_they_change_only_the_rounding(settings):
    base = [*SMALL, *QAT, "adapter=lora", "trainer.accelerator=cuda", "model.head_dim=64"]
    train("plain", base=base)
    train("run", *settings, base=base)
    assert series("run") == pytest.approx(series("plain"), rel=1e-2)


def test_the_chosen_attention_backend_runs_and_the_switches_are_put_back(capsys):
    settings = ["trainer.attention=math", "trainer.deterministic=true", "trainer.max_steps=1"]
    train("run", *settings, callback(Products))
    assert Products.found[1] == 0
    assert "math attention" in capsys.readouterr().out
    assert not torch.are_deterministic_algorithms_enabled()
    assert torch.backends.cuda.flash_sdp_enabled()


def test_flash_attention_3_is_called_in_its_own_layout(monkeypatch):
    calls = []

    def flash_attn_func(q, k, v, deterministic):
        calls.append(deterministic)
        return F.scaled_dot_product_attention(*(x.transpose(1, 2) for x in (q, k, v))).transpose(
            1, 2
        )

    package = type(sys)("flash_attn_interface")
    package.flash_attn_func = flash_attn_func
    monkeypatch.setitem(sys.modules, "flash_attn_interface", package)
    train("plain", *BRIEF, "precision=fp32")
    train("run", *BRIEF, "precision=fp32", "trainer.attention=flash3")
    assert series("run") == series("plain")
    assert len(calls) == 1 + 2 * 4


def test_the_profiler_records_its_window_with_named_scopes():
    train("run", "profile.skip=2", "profile.steps=2")
    (file,) = Path("run/profile").iterdir()
    names = [event.get("name") for event in json.loads(file.read_bytes())["traceEvents"]]
    assert file.name == "step-000003.json"
    for scope in (
        "forward",
        "backward",
        "clip and step",
        "student/blocks.1",
        "student/blocks.0.ffn",
    ):
        assert names.count(scope) == 2, scope


class Flops(Callback):
    def on_train_batch_start(self, trainer, module, batch, index):
        self.counter = FlopCounterMode(display=False).__enter__()

    def on_before_optimizer_step(self, trainer, module, optimizer):
        self.counter.__exit__(None, None, None)
        Flops.found = self.counter.get_total_flops()


@pytest.mark.parametrize("adapter", [["adapter=none"], ["adapter=lora", "adapter.rank=1"]])
def test_the_logged_speed_against_torchs_flop_counter(adapter):
    """It cannot count the CPU's flash attention, and it counts the layers outside the blocks."""
    sizes = ["model.layers=8", "model.heads=4", "model.head_dim=48", "model.ffn_dim=768"]
    settings = ["data.height=128", "data.width=128", "data.batch_size=2", "trainer.max_steps=1"]
    settings += ["trainer.attention=math", "log.peak_tflops=0.5", "callbacks.export=null"]
    found = train("run", *sizes, *settings, *adapter, callback(Flops)).metrics
    assert 1e12 * found["perf/tflops"] * found["perf/step_time"] == pytest.approx(Flops.found, 0.04)
    assert found["perf/mfu"] == found["perf/tflops"] / 0.5


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("trainer.keep_activations=[attention]", "no effect without activation_checkpointing"),
        (f"{MODE}=custom", "needs keep_activations"),
        (f"{MODE}=custom trainer.keep_activations=[query]", "regular expression over attn1"),
        (f"{MODE}=custom trainer.keep_activations=[to_q] trainer.compile=true", "a compiled block"),
        ("trainer.offload_weights=blocks adapter=lora", "needs activation_checkpointing"),
        (f"trainer.offload_weights=blocks {MODE}=full", "add adapter=lora"),
        ("trainer.offload_weights=idle_expert adapter=lora", "needs two experts"),
        ("adapter=lora adapter.base=fp8 strategy=fsdp", "strategy=single or ddp"),
        ("adapter=lora adapter.base=fp8 precision=nvfp4_qat", "remove one of the two"),
        ("trainer.attention=cudnn", "cannot run here"),
        ("trainer.attention=flash3", "flash_attn_interface"),
        ("trainer.tf32=true", "for CUDA GPUs"),
        ("profile.steps=1 profile.skip=6", "leaves no step"),
    ],
)  # fmt: skip
def test_mistakes_are_explained(overrides, message):
    with pytest.raises(UserError, match=message):
        train("run", *overrides.split())
    assert not Path("run").exists()
