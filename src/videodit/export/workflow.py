"""The workflow that comes with a `comfyui` export, and samples it as videodit does."""

import json

from videodit.config.specs import Config
from videodit.models.family import file_for
from videodit.models.workflow import Stretch, Workflow
from videodit.runs.side_files import NEEDS_BRANCH, branch_file, packed_stem

WORKFLOW = "-workflow.json"
"""What follows the stem in its name."""


def workflow_file(stem: str) -> str:
    return stem.removesuffix(NEEDS_BRANCH) + WORKFLOW


def workflow_of(config: Config, stem: str, has_branch: bool) -> str | None:
    """Return the workflow as JSON, or None if ComfyUI cannot run the model."""
    family, sampler, shape = config.model, config.validation, config.data.shape
    if family.sparse_attention():
        return None
    sigmas, stretches = sampler.schedule(family.geometry().tokens(shape)), []
    guidance = sampler.guide(list(family.experts()), {})
    for expert, (lowest, _) in family.experts().items():
        steps = sum(sigma >= lowest for sigma in sigmas[:-1])
        file = file_for(packed_stem(stem, has_branch), family, expert)
        branch = branch_file("comfyui", family, expert, stem) if has_branch else None
        stretches.append(
            Stretch(file, branch, sigmas[: steps + 1], guidance.scale_of(expert, "video"))
        )
        sigmas = sigmas[steps:]
    prompt = ", ".join(filter(None, [config.data.trigger, "A fox trots through fresh snow"]))
    texts = (prompt, sampler.negative_prompt)
    graph = Workflow(config.task.label, shape, *texts, sampler.solver, stretches)
    family.fill_workflow(graph)
    return json.dumps(graph.nodes, indent=2) + "\n" if graph.nodes else None
