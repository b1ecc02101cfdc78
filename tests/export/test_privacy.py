"""An export holds only what serving needs, and one that was downloaded runs and fetches nothing."""

import json
import shutil
import sys
from pathlib import Path

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import videodit
from tests.support.ltx2 import save_single_file, stock_ltx2
from tests.support.pipelines import edit_json
from tests.support.runs import QAT, SHORT, SMALL, contents, train
from tests.support.videos import write_clips
from videodit.cli.main import main

SECRETS = [b"alice", b"grandmother", b"tmp/"]
OWN_TASK = """
from pathlib import Path
from videodit.tasks import TextToVideo

Path("it-ran").touch()

class Own(TextToVideo): pass
"""


@pytest.fixture(scope="module")
def private(tiny_wan, tmp_path_factory):
    """A run in which every path and text names a person."""
    home = tmp_path_factory.mktemp("alice")
    base = shutil.copytree(tiny_wan, home / "alice-base")
    origins = [str(base), "../alice/wan", r"C:\Users\alice\wan"]
    for config, origin in zip(sorted(base.glob("*/config.json")), origins, strict=True):
        edit_json(config, _name_or_path=origin)
    edit_json(base / "tokenizer/tokenizer_config.json", name_or_path=str(base))
    settings = [*SHORT, *QAT, "adapter=lora", "trainer.max_steps=2", f"model.pretrained={base}"]
    settings += [f"data.train={write_clips(home / 'alice-clips', 2)}", "data.trigger=ohwx"]
    settings += ["data.default_caption=my grandmother", "method.preservation_prompts=[alice]"]
    settings += ["method.preservation_weight=1", "callbacks.export.formats=null"]
    return train(home / "run", base=settings).dir


def elsewhere(monkeypatch):
    monkeypatch.setenv("VIDEODIT_CACHE", str(Path("a-strangers-cache").absolute()))


def rewritten(folder, section, **changes):
    record = json.loads(Path(folder, "videodit.json").read_text())
    record["config"][section] |= changes
    Path(folder, "videodit.json").write_text(json.dumps(record | {"checksum": None}))


def test_no_file_of_any_export_names_a_path_a_person_or_a_caption(private):
    for form in ("diffusers", "modelopt", "comfyui", "lora"):
        passes = ["--calibration-passes=1"] if form == "modelopt" else []
        assert main(["export", str(private), f"out/{form}", f"--format={form}", *passes]) == 0
    assert main(["export", str(private), "out/lone.safetensors", "--format=comfyui"]) == 0
    files = contents("out")
    for name in ("export", "export-nvfp4", "adapters"):
        assert (private / name).is_dir()
        files |= contents(private / name)
    assert [(f, secret) for f, raw in files.items() for secret in SECRETS if secret in raw] == []
    assert videodit.load("out/lone.safetensors").config.data.trigger == "ohwx"
    assert "trigger: ohwx" in Path("out/lora/README.md").read_text()


def test_a_qat_run_ends_with_its_packed_model_and_a_pipeline_in_bf16(private):
    packed = load_file(private / "export-nvfp4/transformer/model.safetensors")
    assert packed["blocks.0.attn1.to_q.weight"].dtype == torch.uint8
    assert packed["proj_out.weight"].dtype == torch.bfloat16
    dense = load_file(private / "export/transformer/diffusion_pytorch_model.safetensors")
    assert dense["blocks.0.attn1.to_q.weight"].dtype == torch.bfloat16
    assert dense["proj_out.bias"].dtype == torch.float32


def test_a_base_on_disk_is_found_here_and_asked_for_elsewhere(private, tiny_wan, monkeypatch):
    shutil.copytree(private / "export-nvfp4", "packed")
    shutil.copytree(private / "export", "pipeline")
    expected = videodit.load("packed").sample("ohwx", steps=1).pixels
    elsewhere(monkeypatch)
    with pytest.raises(videodit.UserError, match=r"checksum:\w+.*add model.pretrained="):
        videodit.load("packed")
    found = videodit.load("packed", [f"model.pretrained={tiny_wan}"]).sample("ohwx", steps=1)
    assert torch.equal(found.pixels, expected)
    assert videodit.load("pipeline").config.model.pretrained == str(Path("pipeline").absolute())


def test_an_export_knows_its_data_only_while_it_lies_in_its_run(private, capsys):
    assert videodit.load(private / "export-nvfp4").config.data.train[0].endswith("alice-clips")
    shutil.copytree(private / "export-nvfp4", "packed")
    assert main(["evaluate", "packed"]) == 2
    assert "data." in capsys.readouterr().err


@pytest.mark.ci
def test_a_single_files_own_workflow_is_not_passed_on(tiny_ltx2):
    file = save_single_file("ltx.safetensors", stock_ltx2(folder := tiny_ltx2("2.3")))
    with safe_open(file, "pt") as opened:
        metadata = opened.metadata() | {"prompt": "my grandmother"}
    save_file(load_file(file), "merged.safetensors", metadata)
    words = ["out.safetensors", "--format=comfyui", f"model.text_encoder={folder}"]
    assert main(["export", "merged.safetensors", *words]) == 0
    assert b"grandmother" not in Path("out.safetensors").read_bytes()


def test_a_whole_pipeline_outlasts_the_transformer_that_it_began_with(tiny_wan):
    swap = shutil.copytree(tiny_wan / "transformer", "swap")
    start = [f"model.pretrained={tiny_wan}", f"model.transformer={swap}", "trainer.max_steps=1"]
    train("run", *start, base=SHORT)
    shutil.rmtree(swap)
    assert videodit.load("run/export").config.model.transformer is None


def test_a_folder_of_the_hubs_cache_is_published_as_its_id(tiny_wan):
    base = shutil.copytree(tiny_wan, f"hub/models--owner--some-wan/snapshots/{'a' * 40}")
    assert main(["export", str(base), "out", "--transformer-only"]) == 0
    model = json.loads(Path("out/videodit.json").read_text())["config"]["model"]
    assert (model["pretrained"], model["revision"]) == ("owner/some-wan", "a" * 40)


@pytest.fixture
def download(monkeypatch):
    train("run", "trainer.max_steps=1")
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield shutil.copytree("run/export", "downloaded")
    for name in ("downloaded", "downloaded.helper"):
        sys.modules.pop(name, None)


@pytest.mark.parametrize("section", ["model", "task", "precision", "adapter"])
def test_a_download_imports_no_class_that_it_names(download, section, capsys):
    Path(download, "helper.py").write_text(OWN_TASK)
    rewritten(download, section, _target_="downloaded.helper.Own")
    assert main(["sample", download, "--prompt=x", "--out=a.mp4"]) == 2
    assert f"add {section}._target_=downloaded.helper.Own" in capsys.readouterr().err
    videodit.train(videodit.compose([*SMALL, "trainer.max_steps=1", f"init_from={download}"]))
    assert not Path("it-ran").exists()


def test_a_download_brings_no_config_files_of_its_own(download):
    Path(download, "helper.py").write_text(OWN_TASK)
    Path(download, "m").mkdir()
    Path(download, "m/nano.yaml").write_text("when: {task._target_=a.B: {}}")
    own = "defaults: [/model/wan, _self_]\nmodel: {_target_: downloaded.helper.Own}"
    Path(download, "m.yaml").write_text(f"# @package _global_\n{own}")
    rewritten(download, "model", family="../" * 30 + str(Path(download, "m").absolute())[1:])
    assert videodit.load(download, ["precision=int8"]).config.precision.rotate
    assert not Path("it-ran").exists()


def test_a_class_that_the_user_names_is_imported(download):
    Path(download, "helper.py").write_text(OWN_TASK)
    rewritten(download, "task", _target_="downloaded.helper.Own")
    named = "task._target_=downloaded.helper.Own"
    assert main(["sample", download, named, "--prompt=x", "--out=a.mp4"]) == 0
    assert Path("it-ran").exists()


def test_no_url_of_a_saved_model_is_followed(download):
    url = "http://127.0.0.1:9/clips.tar"
    rewritten(download, "data", train=[url], val=[url], demo_clips=0)
    checkpoint = Path("run/checkpoints/step-000001/checkpoint.json")
    record = json.loads(checkpoint.read_text())
    record["config"]["data"] |= {"train": [url], "val": [url], "demo_clips": 0}
    record["config"]["validation"] |= {"fid_network": "someone/network", "fid_statistics": "/a"}
    checkpoint.write_text(json.dumps(record | {"checksum": None}))
    for source in (download, "run"):
        config = videodit.load(source).config
        assert (config.data.train, config.data.val, config.validation.fid_network) == (None,) * 3
    assert videodit.load("run", [f"data.val={url}"]).config.data.val == (url,)


@pytest.mark.parametrize(
    ("file", "changes"),
    [
        (
            "tokenizer/tokenizer_config.json",
            {"tokenizer_class": "Own", "auto_map": {"AutoTokenizer": ["helper.Own", None]}},
        ),
        ("text_encoder/config.json", {"_attn_implementation_internal": "someone/kernel"}),
    ],
)
def test_a_pipeline_that_asks_for_code_of_its_own_is_refused(tiny_wan, file, changes):
    shutil.copytree(tiny_wan, "model")
    Path("model/tokenizer/helper.py").write_text(OWN_TASK)
    edit_json(Path("model", file), **changes)
    with pytest.raises(videodit.UserError, match="code"):
        videodit.load("model", SHORT[:3]).sample("a", steps=1)
    assert not Path("it-ran").exists()
