"""Saving and loading drafters."""

import json
from pathlib import Path

import pytest
from tiny import TEXT, tiny_inputs, tiny_model

import hf_specprefill as sp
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

    assert loaded.mixtures["greedy"].state() == drafter.mixtures["greedy"].state()
    assert [c.relative() for c in loaded.costs.values()] == [c.relative() for c in drafter.costs.values()] != []
    for used, own in ((model, drafter), (other, loaded)):
        used.generate(**OPTIONS, assistant_model=own, tree_size=8)
    assert sp.last_stats(other).target_passes == sp.last_stats(model).target_passes < 10


def test_a_saved_table_joins_the_default(model, table, tmp_path):
    table.save_pretrained(tmp_path / "sub")
    kinds = [type(part) for part in sp.load_drafter(model, tmp_path, subfolder="sub").drafters]
    assert kinds == [sp.SuffixDrafter, sp.RecyclingDrafter, sp.NgramDrafter]
    config = json.loads((tmp_path / "sub/config.json").read_text())
    assert config["format_version"] == 1
    assert config["tokenizer_fingerprint"] == table.about["tokenizer_fingerprint"]


@pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="needs Linux")
def test_a_table_is_mapped_not_read(table, tmp_path):
    table.save_pretrained(tmp_path)
    loaded = sp.NgramDrafter.from_pretrained(tmp_path)
    ranges = [line.split()[0] for line in Path("/proc/self/maps").read_text().splitlines() if str(tmp_path) in line]
    address = loaded.table.arrays["contexts"].ctypes.data
    assert any(int(start, 16) <= address < int(end, 16) for start, end in (text.split("-") for text in ranges))


def test_format_1_still_opens(model, tokenizer):
    drafter = sp.load_drafter(model, Path(__file__).parent / "formats/drafter-1", tokenizer=tokenizer)
    suffix, recycling, ngram = drafter.start([1], Target(model.config))
    assert suffix.guess((10, 11), 0)[0][1] == (12,)
    assert list(recycling.guess((10, 11), 0)[-1][1]) == [12, 13]
    *context, last = tokenizer.encode("the quick brown")
    assert last in ngram.guess(tuple(context), 0)[0][1]
    assert drafter.mixtures["greedy"].state()["doubt"] != 0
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
        patch.setattr(stored, "VERSION", 2)
        table.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="format version 2"):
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


def test_a_models_folder_is_not_overwritten(table, model_folder):
    with pytest.raises(ValueError, match="holds something else"):
        table.save_pretrained(model_folder)
    assert not Path(model_folder, stored.FILENAME).exists()


def test_push_to_hub_uploads_a_loadable_folder(table, hub_server):
    assert table.push_to_hub("table").startswith(f"{hub_server.url}/team/table/commit/")
    assert sp.NgramDrafter.from_pretrained("team/table").about == table.about


def test_the_general_table_is_cached_and_survives_a_damaged_cache(model, tokenizer, tmp_path, monkeypatch, table):
    builds = []
    monkeypatch.setenv("HF_SPECPREFILL_CACHE", str(tmp_path))
    monkeypatch.setattr(sp.NgramDrafter, "build", lambda *_: builds.append(1) or table)
    target = Target(model.config, tokenizer)
    general_ngrams(target)
    general_ngrams(target)
    assert len(builds) == 1
    next(tmp_path.rglob(stored.FILENAME)).write_bytes(b"damaged")
    assert general_ngrams(target).about == table.about
    assert len(builds) == 2
