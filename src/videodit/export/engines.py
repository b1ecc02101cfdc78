"""Which serving engine takes which export, and the commands with which it samples as videodit does.

`ENGINES` is the one table. A card prints what it allows, and an export that it allows no engine is
refused. `tests/engines` runs the commands of vLLM-Omni and SGLang through those engines' own code.
"""

import json
import shlex
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from videodit.config.specs import Config
from videodit.core.errors import UserError
from videodit.core.flow import shift_for
from videodit.models.family import KnownAs
from videodit.sampling import Sampler

ENGINE_FORMATS = ("modelopt", "vllm-omni")
"""The packed formats that are whole pipelines."""
FOLDER = "THIS_FOLDER"
VLLM_QUANTIZATION, VLLM_BRANCH = "vllm-omni-quantization.json", "branch-lora-for-vllm-omni"
_NUMBERS = {
    "NVFP4": "NVFP4",
    "FP8": "FP8",
    "W4A16_NVFP4": "NVFP4 with weight_only",
    "FP8_PER_CHANNEL_PER_TOKEN": "FP8 with a scale for each row",
}
"""ModelOpt's names of the number formats, with ours."""
_FASTWAN_STEPS = [1000, 757, 522]
_LTX_DISTILLED_STEPS = [1000, 994, 988, 981, 975, 909, 725, 422]


class _CannotRun(Exception):
    """An engine cannot run an export. The message follows its name in a sentence."""


@dataclass(frozen=True)
class Served:
    """What an engine must support to run an export."""

    config: Config
    form: str
    numbers: Collection[str] = ()
    """ModelOpt's names for the formats of its packed layers."""
    branches: Mapping[str, str] = field(default_factory=dict)
    """The file of each expert's low-rank branch."""

    @property
    def model(self) -> KnownAs | None:
        return self.config.model.known_as(self.config.task.label)

    @property
    def sampler(self) -> Sampler:
        return self.config.validation

    @property
    def sigmas(self) -> list[float]:
        tokens = self.config.model.geometry().tokens(self.config.data.shape)
        return [round(sigma, 6) for sigma in self.sampler.schedule(tokens)]

    @property
    def timesteps(self) -> list[int]:
        return [round(1000 * sigma) for sigma in self.sigmas[:-1]]

    @property
    def has_own_steps(self) -> bool:
        """Whether it was distilled for its solver and sigmas, so that no others will do."""
        return self.sampler.solver == "renoise" or self.sampler.sigmas is not None

    @property
    def takes_picture(self) -> bool:
        return self.config.task.label == "i2v"

    def request(self) -> dict[str, Any]:
        """Return the settings that all engines have, under the names that they share."""
        shape, sampler = self.config.data.shape, self.sampler
        request = {"prompt": ", ".join(filter(None, [self.config.data.trigger, "PROMPT"]))}
        if sampler.is_guided:
            request["negative_prompt"] = " ".join(sampler.negative_prompt.split())
        size = {"width": shape.width, "height": shape.height, "num_frames": shape.frames}
        steps = {"num_inference_steps": sampler.steps, "guidance_scale": sampler.guidance}
        (_, (boundary, _)), *later = self.config.model.experts().items()
        if later:
            second = sampler.guidance if sampler.guidance_2 is None else sampler.guidance_2
            steps |= {"guidance_scale_2": second, "boundary_ratio": boundary}
        return request | size | {"fps": round(shape.fps)} | steps

    def shift(self) -> float:
        """Return the shift of a schedule that has no other setting."""
        if self.has_own_steps:
            raise _CannotRun("has no sampler with this model's solver and sigmas")
        tokens = self.config.model.geometry().tokens(self.config.data.shape)
        return shift_for(self.sampler.shift, tokens, is_stretched=True)


@dataclass(frozen=True)
class Engine:
    """One row of the table."""

    name: str
    checked: str
    """How its commands were checked."""
    packed_format: str
    """The format of packed weights that it reads. Each engine also reads `diffusers`."""
    numbers: Collection[str]
    models: Mapping[str, Callable[[Served], str]]
    """Each `KnownAs.kind` that it runs, with the function that writes its commands."""
    mixes_numbers: bool = False
    runs_branch: bool = True
    runs_sparse: bool = True

    def commands(self, served: Served) -> str:
        """Return its instructions in Markdown, which are empty for a model that no engine knows."""
        if served.form not in ("diffusers", self.packed_format):
            raise _CannotRun(f"needs --format {self.packed_format}")
        if others := sorted({*served.numbers} - {*self.numbers}):
            raise _CannotRun(f"does not read {_NUMBERS[others[0]]}")
        if len({*served.numbers}) > 1 and not self.mixes_numbers:
            raise _CannotRun("reads one number format in a model")
        if served.branches and not self.runs_branch:
            raise _CannotRun("merges every LoRA, which would undo the low-rank branch")
        if served.config.model.sparse_attention() and not self.runs_sparse:
            raise _CannotRun("has sparse attention with other tiles")
        if served.model is None:
            return ""
        if served.model.kind not in self.models:
            raise _CannotRun(f"cannot run {served.model.kind}")
        return self.models[served.model.kind](served)


def check_served(served: Served) -> None:
    """Raise UserError if the export's format is for engines, and none of them could run it."""
    reasons = []
    for engine in (each for each in ENGINES if each.packed_format == served.form):
        try:
            engine.commands(served)
            return
        except _CannotRun as reason:
            reasons.append(f"{engine.name} {reason}")
    if reasons:
        other = next(form for form in ENGINE_FORMATS if form != served.form)
        instead = Served(served.config, other, served.numbers, served.branches)
        names = " and ".join(engines_for(instead))
        fix = f"--format {other} for {names}, or " if names else ""
        raise UserError(
            f"no engine could run this model in --format {served.form}: {', and '.join(reasons)}. "
            f"Use {fix}--format nvfp4 for videodit"
        )


def engines_for(served: Served) -> dict[str, str]:
    """Return the instructions for each engine that runs the export."""
    return {name: text for name, (runs, text) in _verdicts(served).items() if runs}


def engine_index(served: Served) -> dict[str, str]:
    """Return what `model_index.json` must say otherwise in a format for engines."""
    kind = served.model.kind if served.model else ""
    if kind.startswith("LTX"):  # they have one pipeline for both tasks
        return {"_class_name": "LTX2Pipeline"}
    is_student = kind and served.form == "vllm-omni" and served.has_own_steps
    return {"_class_name": "WanDMDPipeline"} if is_student else {}  # nothing else chooses that


def engine_usage(served: Served) -> str:
    """Return a card's Markdown: each engine's commands, or why it has none."""
    if served.model is None:
        return "No serving engine knows this model, so its card has no command for one."
    checked = {engine.name: engine.checked for engine in ENGINES}
    parts = [
        f"**{name}.** {checked[name]}\n\n{text}" if runs else f"**{name}** {text}."
        for name, (runs, text) in sorted(_verdicts(served).items(), key=lambda each: not each[1][0])
    ]
    needs = "NVFP4 needs a Blackwell GPU, and FP8 Ada or later. " if served.numbers else ""
    own = "Install an engine in an environment of its own, since each pins an older diffusers."
    return "\n\n".join([needs + own, *parts])


def _verdicts(served: Served) -> dict[str, tuple[bool, str]]:
    verdicts = {}
    for engine in ENGINES:
        try:
            verdicts[engine.name] = True, engine.commands(served)
        except _CannotRun as reason:
            verdicts[engine.name] = False, str(reason)
    return verdicts


def _shell(*commands: Sequence[str], note: str = "") -> str:
    """Return a block of commands, each given as quoted phrases that are not to be split."""
    lines = []
    for first, *phrases in commands:
        lines.append(first)
        for phrase in phrases:
            if len(lines[-1]) + len(phrase) > 96:
                lines[-1] += " \\"
                lines.append(" ")
            lines[-1] += f" {phrase}"
    return "\n".join(["```sh", *lines, "```", *(["", note] if note else [])])


def _flags(settings: Mapping[str, object]) -> list[str]:
    return [f"--{key.replace('_', '-')}={shlex.quote(str(v))}" for key, v in settings.items()]


# vLLM-Omni


def _vllm(served: Served, pipeline: str, request: dict[str, Any]) -> str:
    serve = [f"vllm serve {FOLDER} --omni --port=8091", *_flags({"model_class_name": pipeline})]
    if served.numbers:
        serve.append(f'--diffusion-quantization-config="$(cat {FOLDER}/{VLLM_QUANTIZATION})"')
    note = ""
    if served.branches:
        request["lora"] = {"name": "branch", "path": f"{FOLDER}/{VLLM_BRANCH}", "scale": 1}
        note = "Every request must name the branch: one that does not runs without it."
    texts = {key: json.dumps(v) if isinstance(v, dict) else v for key, v in request.items()}
    fields = [f"--form-string {shlex.quote(f'{key}={text}')}" for key, text in texts.items()]
    fields += ["--form input_reference=@start.png"] * served.takes_picture
    return _shell(serve, ["curl localhost:8091/v1/videos/sync -o video.mp4", *fields], note=note)


def _vllm_wan(served: Served) -> str:
    is_i2v = served.model and served.model.kind == "Wan I2V"
    pipeline = "WanImageToVideoPipeline" if is_i2v else "WanPipeline"
    is_fastwan = served.sampler.solver == "renoise" and served.timesteps == _FASTWAN_STEPS
    if is_fastwan and not is_i2v:
        if served.form != "vllm-omni":
            raise _CannotRun("needs --format vllm-omni, which names its few-step sampler")
        return _vllm(served, "WanDMDPipeline", served.request())
    solver = {
        "flow_shift": served.shift(),
        "extra_params": {"sample_solver": served.sampler.solver},
    }
    return _vllm(served, pipeline, served.request() | solver)


def _vllm_ltx(served: Served) -> str:
    sampler, request = served.sampler, served.request()
    if sampler.solver == "renoise":
        raise _CannotRun("has no sampler with this model's solver")
    if sampler.last_sigma is None:  # it tells a distilled model by that
        if sampler.is_guided or served.timesteps != _LTX_DISTILLED_STEPS:
            raise _CannotRun("runs a schedule without last_sigma only on Lightricks' eight steps")
        return _vllm(served, "LTX2DistilledOneStagePipeline", request)
    guidance, extras = sampler.guide([], {}), dict[str, Any](sigmas=served.sigmas)
    for modality in ("video", "audio"):  # its other kinds of guidance are on unless turned off
        scales = {"cfg": guidance.scale_of("", modality), "stg": 0, "modality": 1}
        scales["rescale"] = sampler.guidance_rescale
        extras |= {f"{modality}_{kind}_scale": scale for kind, scale in scales.items()}
    del request["guidance_scale"]  # which would be for both
    return _vllm(served, "LTX2Pipeline", request | {"extra_params": extras})


# SGLang


def _sglang(served: Served, pipeline: str, settings: dict[str, Any], note: str = "") -> str:
    assert served.model is not None
    model = {"model_path": FOLDER, "model_id": served.model.hub_id, "pipeline_class_name": pipeline}
    if sparse := served.config.model.sparse_attention():
        config = json.dumps({"VSA_sparsity": sparse.share})
        note += " Its sparse attention needs a GPU, so those two flags were only read."
        model |= {"attention_backend": "video_sparse_attn", "attention_backend_config": config}
    if len(served.branches) > 1:
        raise _CannotRun("gives the one LoRA of a command to both experts")
    for file in served.branches.values():
        model |= {"lora_path": f"{FOLDER}/{file}", "lora_merge_mode": "dynamic"}
    picture = {"image_path": "start.png"} if served.takes_picture else {}
    flags = _flags(model | settings | served.request() | picture)
    return _shell(["sglang generate", *flags, "--save-output"], note=note.strip())


def _sglang_wan(served: Served) -> str:
    is_i2v = served.model and served.model.kind == "Wan I2V"
    is_one_plain_expert = not served.takes_picture and len(served.config.model.experts()) == 1
    if served.sampler.solver == "renoise" and is_one_plain_expert and not served.sampler.is_guided:
        steps = ",".join(map(str, served.timesteps))
        return _sglang(served, "WanDMDPipeline", {"dmd_denoising_steps": steps})
    note = "" if served.sampler.solver == "unipc" else "It samples with UniPC, and not with Euler."
    pipeline = "WanImageToVideoPipeline" if is_i2v else "WanPipeline"
    return _sglang(served, pipeline, {"flow_shift": served.shift()}, note)


def _sglang_ltx(served: Served) -> str:
    served.shift()
    if served.takes_picture and served.form == "diffusers":
        raise _CannotRun("needs --format modelopt, which names a pipeline that it knows")
    note = "It takes its shift from the clip's size, and the video's guidance for the sound too."
    return _sglang(served, "LTX2Pipeline", {}, note)


# TensorRT-LLM


def _tensorrt(served: Served) -> str:
    served.shift()
    request = {key: v for key, v in served.request().items() if key != "prompt"}
    note = f"Give each request these settings:\n\n```json\n{json.dumps(request, indent=2)}\n```"
    if sparse := served.config.model.sparse_attention():
        note += (
            f"\n\nIts file of `--visual_gen_args` must choose `algorithm: vsa`, at a sparsity of "
            f"{sparse.share:g}."
        )
    return _shell([f"trtllm-serve {FOLDER}"], note=note)


_WANS = ("Wan T2V", "Wan I2V", "Wan TI2V")
_RUN = (
    "Commands of this kind have run through version {}'s own code, on a CPU with stand-in kernels."
)
ENGINES = (
    Engine(
        "vLLM-Omni",
        _RUN.format("0.30.0"),
        packed_format="vllm-omni",
        numbers=tuple(_NUMBERS),
        models=dict.fromkeys(_WANS, _vllm_wan) | dict.fromkeys(["LTX-2.0", "LTX-2.3"], _vllm_ltx),
        mixes_numbers=True,
        runs_sparse=False,
    ),
    Engine(
        "SGLang",
        _RUN.format("1.0.1"),
        packed_format="modelopt",
        numbers=("NVFP4", "FP8"),
        models=dict.fromkeys(_WANS, _sglang_wan) | {"LTX-2.0": _sglang_ltx},
    ),
    Engine(
        "TensorRT-LLM",
        "Its source was only read: this command has never run.",
        packed_format="modelopt",
        numbers=("NVFP4", "FP8"),
        models=dict.fromkeys(_WANS, _tensorrt),
        runs_branch=False,
    ),
)
