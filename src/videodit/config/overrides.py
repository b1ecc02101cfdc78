"""Making overrides typed at a shell fit Hydra's grammar."""

from pathlib import Path

from hydra.core.override_parser.types import Quote, QuotedString

from videodit.core.errors import UserError
from videodit.core.paths import absolute

_SEARCH_PATH = "hydra.searchpath"

# Their values are paths or prose, in which Hydra would misread commas, braces, spaces and `=`.
_TEXT_KEYS = {
    "adapter.also_train",
    "adapter.init_from",
    "adapter.merge",
    "adapter.targets",
    "data.caption_column",
    "data.root",
    "data.train",
    "data.val",
    "data.video_column",
    "init_from",
    "logger.entity",
    "logger.name",
    "logger.project",
    "model.image_encoder",
    "model.pretrained",
    "model.revision",
    "model.text_encoder",
    "model.transformer",
    "model.transformer_2",
    "model.vae",
    "optim.freeze",
    "precision.exclude",
    "precision.include",
    "resume",
    "run.dir",
    "validation.fid_network",
    "validation.fid_statistics",
    "validation.negative_prompt",
}


def quote_text(override: str) -> str:
    """Quote the value of a text key, unless it is null, a list or quoted already."""
    key, equals, value = override.partition("=")
    enclosed = len(value) > 1 and value[0] + value[-1] in ("''", '""')
    takes_lists = key.lstrip("+").startswith(("data.", "adapter.merge", "adapter.init_from"))
    is_list = takes_lists and value[:1] + value[-1:] in ("[]", "{}" if "adapter." in key else "[]")
    if key.lstrip("+") not in _TEXT_KEYS or not equals or value == "null" or enclosed or is_list:
        return override
    return f"{key}={QuotedString(value, Quote.single).with_quotes()}"


def key_of(override: str) -> str:
    return override.partition("=")[0].lstrip("+~")


def is_for_hydra(override: str) -> bool:
    """Apart from the search path, which `--config-dir` sets and every job needs."""
    return key_of(override).startswith(("hydra.", "hydra/")) and key_of(override) != _SEARCH_PATH


def config_dir_override(folder: str) -> str:
    """Lets Hydra find a user's own choices, such as `FOLDER/precision/mine.yaml`."""
    if not Path(folder).is_dir():
        raise UserError(f"--config-dir {folder} is not a folder: check the path")
    url = QuotedString(f"file://{absolute(folder)}", Quote.single).with_quotes()
    return f"{_SEARCH_PATH}=[{url}]"
