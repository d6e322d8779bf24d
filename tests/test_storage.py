"""Saving and loading drafters."""

import errno
import json
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from tiny import TEXT, tiny_inputs, tiny_model, tiny_tokenizer
from trained import dlite, owl

import hf_specprefill as sp
from hf_specprefill import hub, saving
from hf_specprefill.drafters import Target, stored
from hf_specprefill.drafters.default import general_ngrams

OPTIONS = {**tiny_inputs(8), "max_new_tokens": 30}


@pytest.fixture
def table(tokenizer):
    return sp.NgramDrafter.build([TEXT], tokenizer)


def test_everything_learned_comes_back(model, table, tmp_path):
    drafter = sp.load_drafter(model, table)
    model.generate(**OPTIONS, assistant_model=drafter)
    drafter.save_pretrained(tmp_path)
    loaded = sp.load_drafter(other := tiny_model(), tmp_path)

    assert loaded.rankers["greedy"].state() == drafter.rankers["greedy"].state()
    assert [c.relative() for c in loaded.costs.values()] == [c.relative() for c in drafter.costs.values()] != []
    for used, own in ((model, drafter), (other, loaded)):
        used.generate(**OPTIONS, assistant_model=own, tree_size=8)
    assert sp.last_stats(other).target_passes == sp.last_stats(model).target_passes < 10


def test_a_saved_table_joins_the_default(model, table, tmp_path):
    table.save_pretrained(tmp_path / "sub")
    kinds = [type(part) for part in sp.load_drafter(model, tmp_path, subfolder="sub").drafters]
    assert kinds == [sp.SuffixDrafter, sp.RecyclingDrafter, sp.NgramDrafter]
    config = json.loads((tmp_path / "sub/config.json").read_text())
    assert config["format_version"] == 3
    assert config["tokenizer_fingerprint"] == table.about["tokenizer_fingerprint"]


@pytest.mark.parametrize("kind", ["ngram", "owl", "dlite"])
def test_a_loaded_drafter_outlives_its_file(table, tmp_path, kind):
    drafter = {"ngram": lambda: table, "owl": owl, "dlite": dlite}[kind]()
    drafter.save_pretrained(tmp_path)
    loaded = stored.StoredDrafter.from_pretrained(tmp_path)
    path = tmp_path / stored.FILENAME
    # Zeros show through a mapping, so this fails before the truncation could kill the test run.
    for content in (bytes(path.stat().st_size), b""):
        path.write_bytes(content)
        np.testing.assert_equal(loaded.state()[1], drafter.state()[1])


def flip_a_bit(path):
    """In the lowest byte of the last array's last number, which leaves it plausible."""
    content = bytearray(path.read_bytes())
    content[-4] ^= 2
    path.write_bytes(content)


def test_a_flipped_bit_is_noticed(table, tmp_path):
    table.save_pretrained(tmp_path)
    flip_a_bit(tmp_path / stored.FILENAME)
    with pytest.raises(ValueError, match="do not match their checksum"):
        sp.NgramDrafter.from_pretrained(tmp_path)


@pytest.mark.parametrize(
    ("name", "value"),
    [("contexts", -1), ("starts", 10**6), ("starts", -1), ("totals", 0), ("tokens", -1), ("counts", 0), ("counts", 99)],
)
def test_impossible_values_are_refused_without_a_checksum(table, tmp_path, name, value):
    table.save_pretrained(tmp_path)
    header, tensors = hub.read_tensors(tmp_path / stored.FILENAME)
    del header["crc32"]
    tensors[name][3] = value
    hub.write_tensors(tmp_path / stored.FILENAME, header, tensors)
    with pytest.raises(ValueError, match="arrays are damaged"):
        sp.NgramDrafter.from_pretrained(tmp_path)


def test_format_1_still_opens(model, tokenizer):
    drafter = sp.load_drafter(model, Path(__file__).parent / "formats/drafter-1", tokenizer=tokenizer)
    suffix, recycling, ngram = drafter.start([1], Target(model.config))
    assert suffix.guess((10, 11), 0)[0][1] == (12,)
    assert list(recycling.guess((10, 11), 0)[-1][1]) == [12, 13]
    *context, last = tokenizer.encode("the quick brown")
    assert last in ngram.guess(tuple(context), 0)[0][1]
    assert drafter.rankers["greedy"].state()["doubt"] != 0
    assert drafter.costs["example"].relative()[8] > 1


@pytest.mark.parametrize("kept", [0, 5, 100, -1])
def test_a_truncated_table(table, tmp_path, kept):
    table.save_pretrained(tmp_path)
    path = tmp_path / stored.FILENAME
    path.write_bytes(path.read_bytes()[:kept])
    with pytest.raises(ValueError, match=r"^[^\n]*drafter.safetensors is truncated or damaged[^\n]*$"):
        sp.NgramDrafter.from_pretrained(tmp_path)


def test_a_newer_format_and_another_kind(table, tmp_path, monkeypatch):
    table.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="holds a NgramDrafter, not a SuffixDrafter"):
        sp.SuffixDrafter.from_pretrained(tmp_path)
    with monkeypatch.context() as patch:
        patch.setattr(stored, "VERSION", 4)
        table.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="format version 4"):
        sp.NgramDrafter.from_pretrained(tmp_path)


def test_an_interrupted_save_leaves_the_old_table(table, tokenizer, tmp_path, monkeypatch):
    table.save_pretrained(tmp_path)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}

    def interrupted(arrays, path, metadata):
        path.write_bytes(b"half a file")
        raise KeyboardInterrupt

    monkeypatch.setattr("safetensors.torch.save_file", interrupted)
    with pytest.raises(KeyboardInterrupt):
        sp.NgramDrafter.build(["other text"], tokenizer).save_pretrained(tmp_path)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


SLOW_SAVE = """
import sys
from hf_specprefill import saving
with saving.replacing(sys.argv[1]) as temporary:
    temporary.write_text("whole")
    temporary.with_name(".tmp123").write_text("as safetensors leaves it")
    print(flush=True)
    input()
"""


@pytest.mark.parametrize("killed", [False, True])
def test_a_save_clears_up_after_a_killed_one_only(tmp_path, killed):
    (tmp_path / ".theirs.tmp").mkdir()
    command = [sys.executable, "-c", SLOW_SAVE, tmp_path / "slow"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        assert list(tmp_path.rglob(".tmp123"))
        if killed:
            process.kill()
            process.wait()
        hub.write_text(tmp_path / "later", "text")
        if not killed:
            process.communicate(b"\n")
            assert (tmp_path / "slow").read_text() == "whole"
    assert {path.name for path in tmp_path.iterdir()} == {".theirs.tmp", "later", *["slow"] * (not killed)}


def test_saves_in_threads_leave_each_other_alone(tmp_path):
    with saving.replacing(tmp_path / "file") as temporary, ThreadPoolExecutor(4) as pool:
        temporary.write_text("last")
        list(pool.map(lambda number: hub.write_text(tmp_path / "file", str(number)), range(60)))
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"file": "last"}


def test_saving_where_there_are_no_locks(tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr("fcntl.flock", refuse)
    with saving.replacing(tmp_path / "first") as temporary:
        temporary.write_text("1")
        hub.write_text(tmp_path / "second", "2")
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"first": "1", "second": "2"}


def test_a_models_folder_is_not_overwritten(table, model_folder):
    with pytest.raises(ValueError, match="holds something else"):
        table.save_pretrained(model_folder)
    assert not Path(model_folder, stored.FILENAME).exists()


def test_push_to_hub_uploads_a_loadable_folder(table, hub_server):
    assert table.push_to_hub("table").startswith(f"{hub_server.url}/team/table/commit/")
    assert sp.NgramDrafter.from_pretrained("team/table").about == table.about


def put_a_file_in_place_of(folder):
    shutil.rmtree(folder)
    folder.write_text("a file")


DAMAGE = {
    "truncated": lambda path: path.write_bytes(b"damaged"),
    "deleted": Path.unlink,
    "inside its arrays": flip_a_bit,
    "with its config": lambda path: [file.write_bytes(bytes(99)) for file in path.parent.iterdir()],
    "a file for the folder": lambda path: put_a_file_in_place_of(path.parent),
    "another's table": lambda path: sp.NgramDrafter.build([TEXT], tiny_tokenizer("a")).save_pretrained(path.parent),
}


@pytest.fixture
def general_table(model, tokenizer, table, tmp_path, monkeypatch):
    """A function that asks for the default table, checks it, and tells whether it had to be built."""
    builds = []
    monkeypatch.setenv("HF_SPECPREFILL_CACHE", str(tmp_path))
    monkeypatch.setattr("hf_specprefill.drafters.default.corpus_texts", lambda: builds.append(1) or [TEXT])

    def was_built():
        builds.clear()
        np.testing.assert_equal(general_ngrams(Target(model.config, tokenizer)).state(), table.state())
        return bool(builds)

    return was_built


@pytest.mark.parametrize("damage", DAMAGE)
def test_the_general_table_is_cached_and_rebuilt_once_if_damaged(general_table, tmp_path, damage):
    assert [general_table(), general_table()] == [True, False]
    DAMAGE[damage](next(tmp_path.rglob(stored.FILENAME)))
    assert [general_table(), general_table()] == [True, False]


def test_a_cache_folder_that_is_a_file(general_table, tmp_path, caplog):
    (tmp_path / "ngrams").write_text("a file")
    assert [general_table(), general_table()] == [True, True]
    assert "could not be cached" in caplog.text


def test_a_cache_folder_without_permission(general_table, tmp_path, caplog, monkeypatch):
    def refusing(original):
        def call(path, *arguments, **options):
            if path.is_relative_to(tmp_path):
                raise PermissionError(errno.EACCES, "Permission denied", str(path))
            return original(path, *arguments, **options)

        return call

    assert general_table()
    for name in ("is_dir", "is_file", "stat", "open", "mkdir", "unlink"):  # file modes would not stop root
        monkeypatch.setattr(Path, name, refusing(getattr(Path, name)))
    assert general_table()
    assert "Permission denied" in caplog.text
