import errno
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.damage import FOREIGN, add_foreign, has_foreign, tree
from tests.support.runs import ROOT, listing
from videodit.core.errors import UserError
from videodit.files import outputs
from videodit.files.atomic import write_text

OLD = {"README.md": "old card", "vae/config.json": "old", "vae/gone.bin": "old"}
NEW = {"README.md": "new card", "vae/config.json": "new", "added/more.bin": "new"}


def write(out, files, meanwhile=lambda: None):
    with outputs.folder(Path(out), "videodit.json", lambda: None) as folder:
        for name, text in (files | {"videodit.json": "{}"}).items():
            write_text(folder / name, text)
        meanwhile()


def texts(folder):
    return {n: data.decode() for n, data in tree(folder).items() if n != "videodit.json"}


def in_a_process(script):
    header = "import os, signal\nfrom pathlib import Path\nfrom videodit.files import outputs\n"
    environment = os.environ | {"PYTHONPATH": str(ROOT / "src")}
    return subprocess.run([sys.executable, "-c", header + script], env=environment).returncode


def test_an_output_replaces_the_last_ones_files_and_no_others():
    write("out", OLD)
    add_foreign("out")
    write("out", NEW)
    assert texts("out") == NEW | {name: data.decode() for name, data in FOREIGN.items()}
    assert json.loads(Path("out/videodit.json").read_text())["files"].keys() == NEW.keys()
    assert listing(".") == ["out"]


def test_edited_files_are_kept_and_the_card_stays_in_place(capsys):
    write("out", OLD)
    for name in OLD:
        Path("out", name).write_text("my words")
    write("out", NEW)
    kept = dict.fromkeys(["README.md", "vae/config.json.kept", "vae/gone.bin"], "my words")
    assert texts("out") == NEW | kept
    assert "it is now config.json.kept" in capsys.readouterr().out


def test_nothing_is_written_through_a_link_to_the_users_folder():
    write_text(Path("mine/config.json"), "mine")
    Path("out").mkdir()
    Path("out/vae").symlink_to("../mine")
    write("out", NEW)
    assert texts("mine") == {"config.json": "mine"}
    assert Path("out/vae/config.json").read_text() == "new"


def test_a_full_disk_is_named_and_leaves_the_old_output_and_no_litter():
    def fill():
        raise OSError(errno.ENOSPC, "No space left on device")

    write("out", OLD)
    for out in ("out", "new"):
        with pytest.raises(OSError, match=f"No space left on device: '.*/{out}'"):
            write(out, NEW, fill)
    assert texts(".") == {f"out/{n}": text for n, text in OLD.items()} | {
        "out/videodit.json": Path("out/videodit.json").read_text()
    }
    assert listing(".") == ["out"]


def test_an_existing_folder_is_never_renamed_nor_its_parent_touched(monkeypatch):
    Path("mount/lost+found").mkdir(parents=True)
    before = Path("mount").stat().st_ino, Path().stat().st_mtime_ns
    monkeypatch.chdir("mount")
    with outputs.folder(Path()) as folder:
        write_text(folder / "a", "new")
    assert listing(".") == ["a", "lost+found"]
    assert (Path().stat().st_ino, Path("..").stat().st_mtime_ns) == before


@pytest.mark.parametrize("exists", [False, True])
def test_of_two_writers_the_first_wins_and_a_file_saved_meanwhile_stays(exists):
    def rival():
        add_foreign("out")
        with pytest.raises(UserError, match="another process is writing"):
            write("out", OLD)

    if exists:
        Path("out").mkdir()
    write("out", NEW, rival)
    assert has_foreign("out")
    assert texts("out").keys() == NEW.keys() | FOREIGN.keys()
    assert listing(".") == ["out"]


@pytest.mark.parametrize("name", ["SIGTERM", "SIGHUP", "SIGKILL"])
def test_a_signal_leaves_nothing_or_what_the_next_writer_clears(name):
    script = f"with outputs.folder(Path('out')) as new:\n  signal.raise_signal(signal.{name})"
    assert in_a_process(script) == -signal.Signals[name]
    assert len(listing(".")) == (name == "SIGKILL")
    write("out", NEW)
    assert listing(".") == ["out"]


def test_a_kill_at_any_point_of_the_move_leaves_the_old_output_or_the_new(monkeypatch):
    """Each state that the disk passes through is copied, and then settled."""
    write("out", OLD)
    add_foreign("out")
    old, states = tree("out"), []

    def noting(call):
        return lambda *arguments, **options: (
            states.append(tree("out")),
            call(*arguments, **options),
        )[1]

    with monkeypatch.context() as patched:
        for name in ("rename", "replace", "unlink", "rmdir"):
            patched.setattr(os, name, noting(getattr(os, name)))
        write("out", NEW)
    outcomes = []
    for number, state in enumerate(states):
        for name, data in state.items():
            write_text(Path(f"copy{number}", name), data.decode())
        outputs.settle(Path(f"copy{number}"))
        visible = {n: d for n, d in tree(f"copy{number}").items() if ".unfinished" not in n}
        outcomes.append([old, tree("out")].index(visible))
    assert outcomes == sorted(outcomes)
    assert outcomes.count(0) > 1 and outcomes.count(1) > 5


def test_a_file_is_replaced_only_if_it_has_the_mark_and_a_link_stays_a_link():
    Path("link").symlink_to("page")
    for text in ("ours 1", "ours 2"):
        outputs.write_text(Path("link"), text, mark="ours")
    Path("table").write_text("theirs")
    with pytest.raises(UserError, match="table exists, and this command did not write it"):
        outputs.write_text(Path("table"), "ours", mark="ours")
    assert texts(".") == {"link": "ours 2", "page": "ours 2", "table": "theirs"}
    assert Path("link").is_symlink()
