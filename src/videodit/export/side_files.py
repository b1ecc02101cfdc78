"""Writing a calibrated model's low-rank branch, as an ordinary LoRA, and its folds.

`runs.side_files` names the files, and a `Reader` reads them.
"""

import json
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor
from torch.nn import functional as F

from videodit.export.diffusers import Checksums
from videodit.export.engines import VLLM_BRANCH
from videodit.files.store import Store
from videodit.files.tensor_files import check_finite, load_tensors, save_tensors
from videodit.lora.files import BRANCH, NEEDED_BRANCH, write_adapter
from videodit.lora.layer import DOWN
from videodit.models.family import Family
from videodit.models.parts import renamed
from videodit.runs.record import Record
from videodit.runs.side_files import DEFAULT_STEM, ID, branch_file, folds_file, id_of
from videodit.runs.weights import read_branch, read_folds


def with_side_files(
    record: Record, expert: str, branch: Mapping[str, Tensor], folds: Mapping[str, Tensor]
) -> Record:
    """Return the record with the ids of an expert's branch and folds, if it has those."""
    if branch:
        record = replace(record, branches=record.branches | {expert: id_of(_as_stored(branch))})
    return replace(record, folds=record.folds | {expert: id_of(folds)}) if folds else record


def _as_stored(branch: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return the factors in bf16, with zeros up to one rank.

    diffusers takes one alpha for a file, so a layer of another rank would get another scale.
    """
    rank = max((len(t) for name, t in branch.items() if name.endswith(DOWN)), default=0)
    return {
        name: F.pad(
            t.detach().to("cpu", torch.bfloat16),
            (0, 0, 0, rank - len(t)) if name.endswith(DOWN) else (0, rank - t.shape[1]),
        )
        for name, t in branch.items()
    }


def write_side_files(
    folder: Path,
    family: Family,
    expert: str,
    record: Record,
    branch: Mapping[str, Tensor],
    folds: Mapping[str, Tensor],
    stem: str = DEFAULT_STEM,
    packed: str | None = None,
) -> None:
    """Write those of an expert's files that `record` has an id of, and read them back.

    `packed` is the name of the file whose weights the branch completes, if it has just one.
    """

    def check(wanted: Mapping[str, Tensor], read: Callable[..., dict[str, Tensor]]) -> None:
        checksums = Checksums()
        for name, tensor in wanted.items():
            checksums.expect(name, tensor)
        checksums.check(read(Store.at(folder), record, family, expert, stem).items())

    if own := record.branches.get(expert):
        check_finite((branch := _as_stored(branch)).items(), record.step)
        file = folder / branch_file(record.layout, family, expert, stem)
        rename = family.original_name if record.layout == "comfyui" else None
        write_adapter(file, branch, rename, {ID: own} | _is_branch(packed or f"{expert}/"))
        check(branch, read_branch)
    if folds and (own := record.folds.get(expert)):
        tensors = ((n, t.float() if t.is_floating_point() else t.int()) for n, t in folds.items())
        save_tensors(folder / folds_file(family, expert, stem), tensors, **{ID: own})
        check(folds, read_folds)


def needs_branch(
    record: Record, family: Family, expert: str, stem: str = DEFAULT_STEM
) -> dict[str, str]:
    """Return what an expert's weights say of their branch in their metadata, if they have one."""
    file = branch_file(record.layout, family, expert, stem)
    text = f"These weights are wrong without {file}, run as an unmerged LoRA at strength 1."
    return {NEEDED_BRANCH: text} if expert in record.branches else {}


def _is_branch(packed: str) -> dict[str, str]:
    return {
        BRANCH: f"This LoRA is the low-rank branch of {packed}, and fits no other model. Run it "
        "unmerged, at strength 1."
    }


def write_for_vllm_omni(folder: Path, family: Family, record: Record) -> None:
    """Copy all experts' branches into one of PEFT's folders, under vLLM-Omni's own names."""
    tensors, checksums = {}, Checksums()
    for expert in record.branches:
        for key, tensor in load_tensors(folder / branch_file(record.layout, family, expert)):
            name = renamed(
                key.removeprefix("transformer."), family.engine_names.get("vLLM-Omni", ())
            )
            tensors[name := f"base_model.model.{expert}.{name}"] = tensor
            checksums.expect(name, tensor)
    (folder / VLLM_BRANCH).mkdir()
    file = folder / VLLM_BRANCH / "adapter_model.safetensors"
    save_tensors(file, tensors.items(), **_is_branch("the pipeline that has this folder"))
    checksums.check(load_tensors(file))
    downs = {n.removesuffix(".lora_A.weight"): t for n, t in tensors.items() if ".lora_A." in n}
    rank = max(map(len, downs.values()))
    layers = sorted(name.removeprefix("base_model.model.") for name in downs)
    config = {"peft_type": "LORA", "r": rank, "lora_alpha": rank, "target_modules": layers}
    file.with_name("adapter_config.json").write_text(json.dumps(config, indent=2) + "\n")
