"""A save keeps a file's permissions and links, and two writers lose nothing."""

import errno
import json
import os
import shutil
import stat
import struct
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from tiny import TEXT, tiny_model
from trained import owl, train

import hf_specprefill as sp
from hf_specprefill import hub, saving
from hf_specprefill.training import api, trainer

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="it needs POSIX's permissions and pipes")

SAVES = {
    "text": lambda folder, _: hub.write_text(folder / "note.txt", "A secret"),
    "tensors": lambda folder, _: hub.write_tensors(folder / "t.safetensors", {}, {"x": torch.ones(3)}),
    "head": lambda folder, _: owl().save_pretrained(folder),
    "gguf": lambda folder, tokenizer: sp.save_gguf(tiny_model(), folder / "model.gguf", tokenizer),
}


@pytest.fixture(autouse=True)
def usual_umask():
    before = os.umask(0o022)
    yield
    os.umask(before)


@pytest.fixture
def file(tmp_path):
    (path := tmp_path / "file").write_text("The old and longer text")
    return path


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.parametrize("link", [os.symlink, os.link])
@pytest.mark.parametrize("save", SAVES.values(), ids=SAVES)
def test_a_save_keeps_permissions_and_links(tmp_path, tokenizer, save, link):
    real, linked = tmp_path / "real", tmp_path / "linked"
    save(real, tokenizer)
    whole = contents(real)
    linked.mkdir()
    for path in real.iterdir():
        assert mode(path) == 0o644
        path.write_bytes(path.read_bytes() + b" ")
        path.chmod(0o640)
        link(path, linked / path.name)
    save(linked, tokenizer)
    assert contents(real) == contents(linked) == whole
    assert all(mode(path) == 0o640 and path.samefile(linked / path.name) for path in real.iterdir())


def test_a_link_to_a_file_that_is_yet_to_be_written(tmp_path):
    (tmp_path / "link").symlink_to("elsewhere/file")
    hub.write_text(tmp_path / "link", "text")
    assert (tmp_path / "elsewhere/file").read_text() == "text"


def test_a_private_file_is_never_readable_by_others(file, monkeypatch):
    file.chmod(0o600)
    modes, replace = [], os.replace
    monkeypatch.setattr(
        os, "replace", lambda new, old: (modes.append(stat.S_IMODE(os.stat(new).st_mode)), replace(new, old))
    )
    with saving.replacing(file) as temporary:
        assert mode(temporary.parent) == 0o700
        temporary.write_text("A secret")
    assert modes == [0o600]


@pytest.mark.parametrize("may_give_away", [True, False])
def test_the_owner_and_the_group_stay(file, monkeypatch, may_give_away):
    if os.geteuid():
        pytest.skip("only root can make another's file")

    def refuse(*_):
        raise PermissionError(errno.EPERM, "Operation not permitted")

    os.chown(file, 1234, 5678)
    if not may_give_away:
        monkeypatch.setattr(os, "chown", refuse)
    hub.write_text(file, "new")
    assert (file.stat().st_uid, file.stat().st_gid, contents(file.parent)) == (1234, 5678, {"file": b"new"})


@pytest.mark.skipif(sys.platform != "linux", reason="it sets Linux's access lists")
@pytest.mark.parametrize("kind", ["access", "default"])
def test_an_access_list_is_neither_lost_nor_gained(file, kind):
    entries = [(1, 6, -1), (2, 4, 1234), (4, 0, -1), (16, 4, -1), (32, 0, -1)]  # only the user 1234 may read too
    listed = struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *entry) for entry in entries)
    try:
        os.setxattr(file if kind == "access" else file.parent, f"system.posix_acl_{kind}", listed)
    except OSError:
        pytest.skip("this file system has no access lists")
    before = {name: os.getxattr(file, name) for name in os.listxattr(file)}
    hub.write_text(file, "new")
    assert {name: os.getxattr(file, name) for name in os.listxattr(file)} == before


def test_a_saved_file_has_a_new_time(file):
    os.utime(file, (0, 0))
    hub.write_text(file, "new")
    assert file.stat().st_mtime > 0


def test_a_failed_copy_into_a_hard_link_leaves_the_new_content_whole(file, monkeypatch):
    def fill_the_disk(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    os.link(file, file.with_name("other"))
    monkeypatch.setattr(shutil, "copyfileobj", fill_the_disk)
    with pytest.raises(OSError, match=r"new content is in .*file\.\w+\.new"):
        hub.write_text(file, "new")
    (spare,) = file.parent.glob("*.new")
    assert (spare.read_text(), mode(spare)) == ("new", 0o600)


def test_a_named_pipe_gets_one_report(run, model_folder, tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    options = ["--setups", "stock", "--repeats", 1, "--nodes", 1, "--json", pipe]
    with ThreadPoolExecutor(1) as pool:
        read = pool.submit(pipe.read_text)
        run("bench", "sweep", model_folder, "10,20", *options)
    assert [row["context"] for row in json.loads(read.result())["passes"]] == [10, 20]
    assert pipe.is_fifo()
    assert "is a pipe or a device" in run("chat", model_folder, "--history", pipe, code=1).err


def test_standard_output_is_appended_to_where_the_shell_does_so(file):
    code = "from hf_specprefill import saving\nprint(1)\nwith saving.replacing('/dev/stdout') as t: t.write_text('2')"
    with file.open("a") as log:
        subprocess.run([sys.executable, "-c", f"{code}\nprint(3)"], stdout=log, check=True)
    assert file.read_text() == "The old and longer text1\n23\n"


@pytest.mark.parametrize("link", [os.symlink, os.link])
def test_a_second_writer_is_refused_under_any_name(file, link):
    link(file, other := file.with_name("other"))
    with saving.exclusively(file):
        hub.write_text(file, "first")
        with pytest.raises(OSError, match="other is in use"), saving.exclusively(other):
            pass
    with saving.exclusively(other):
        hub.write_text(other, "second")
    assert contents(file.parent) == {"file": b"second", "other": b"second"}


def test_a_killed_writer_keeps_nobody_out(file):
    code = "import sys\nfrom hf_specprefill import saving\nwith saving.exclusively(sys.argv[1]): input('\\n')"
    with subprocess.Popen([sys.executable, "-c", code, file], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        with pytest.raises(OSError, match="in use"), saving.exclusively(file):
            pass
        process.kill()
    with saving.exclusively(file):
        hub.write_text(file, "new")
    assert contents(file.parent) == {"file": b"new"}


@pytest.mark.parametrize(
    ("command", "step"),
    [
        ("chat {model} --history {out}", "builtins.input"),
        ("eval needle --scorer {model} --methods random --rows 1 --length 100 --out {out}", "os.fsync"),
        ("bench sweep {model} 10 --setups stock --repeats 1 --json {out}", "os.fsync"),
        ("build-ngrams {model} {chats} -o {out}", "os.fsync"),
    ],
    ids=lambda value: value.split()[0],
)
def test_a_command_is_refused_while_another_writes_its_file(run, model_folder, tmp_path, monkeypatch, command, step):
    messages = [{"role": "user", "content": "Which fox?"}, {"role": "assistant", "content": TEXT}]
    (chats := tmp_path / "chats.jsonl").write_text(json.dumps({"messages": messages}))
    arguments, errors = command.format(model=model_folder, chats=chats, out=tmp_path / "out").split(), []

    def start_another(_):
        errors.append(run(*arguments, code=1).err)
        return "/exit"

    monkeypatch.setattr(step, start_another)
    run(*arguments)
    assert errors and all("out is in use by another run" in error for error in errors)
    assert {path.name for path in tmp_path.iterdir()} - {"out.prefixes"} == {"chats.jsonl", "out"}


@pytest.mark.parametrize(
    ("step", "second", "refused"),
    [
        ((api, "collect"), ("other", 1), r"answers\.jsonl"),
        ((trainer.Trainer, "run"), ("other", 1), r"owl-\w+\.safetensors"),
        ((trainer.Trainer, "run"), ("head", 2), "head"),
        ((trainer.Trainer, "run"), ("other", 2), None),
    ],
    ids=["answers", "checkpoint", "output", "shared"],
)
def test_two_training_runs_share_only_finished_answers(model, tmp_path, monkeypatch, step, second, refused):
    options, original = {"work": tmp_path / "work", "count": 4, "spec_steps": 0}, getattr(*step)

    def start_another(*arguments):
        monkeypatch.setattr(*step, original)
        if refused:
            with pytest.raises(OSError, match=f"{refused} is in use"):
                train(model, "owl", tmp_path / second[0], max_steps=second[1], **options)
        else:
            train(model, "owl", tmp_path / second[0], max_steps=second[1], **options)
        return original(*arguments)

    monkeypatch.setattr(*step, start_another)
    train(model, "owl", tmp_path / "head", max_steps=1, **options)
    assert getattr(*step) is original
    assert sp.OwlDrafter.from_pretrained(tmp_path / "head").head.config.training["prompts"] == 3
    assert (tmp_path / "other").exists() == (not refused)
    assert not list(tmp_path.rglob("*.lock"))
