"""Heads on disk and on the Hub, and the released ones."""

import copy
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from accelerate import Accelerator
from huggingface_hub import ModelCard
from parity import stock
from tiny import tiny_inputs
from trained import dlite, owl, train
from transformers import AutoConfig

import hf_specprefill as sp
from hf_specprefill import hub
from hf_specprefill.drafters.heads.owl import OwlHead
from hf_specprefill.drafters.stored import FILENAME, StoredDrafter
from hf_specprefill.training.examples import Examples
from hf_specprefill.training.stages import Materials, plan_stages
from hf_specprefill.training.store import StateStore
from hf_specprefill.training.trainer import Trainer

ROOT = Path(__file__).parents[1]
KINDS = {"owl": lambda: owl(spec=True), "dlite": dlite, "howl": lambda: sp.HowlDrafter(owl(), threshold=1.5)}


@pytest.mark.parametrize("kind", KINDS)
def test_a_saved_head_drafts_as_before(model, kind, tmp_path):
    (drafter := KINDS[kind]()).save_pretrained(tmp_path)
    counts = []
    for one in (drafter, type(drafter).from_pretrained(tmp_path)):
        sp.enable(model, one, kernels=False).generate(**tiny_inputs(6), max_new_tokens=40, tree_size=12)
        counts.append((sp.last_stats(model).by_drafter, sp.last_stats(model).slots))
    assert counts[0] == counts[1]
    assert sp.last_stats(model).accepted > 0


@pytest.mark.parametrize("kind", ["owl", "dlite"])
def test_a_head_in_int8_is_within_half_a_step_and_is_not_rounded_twice(kind, tmp_path):
    drafter = copy.deepcopy(KINDS[kind]())
    name, matrix = next((name, x) for name, x in drafter.head.state_dict().items() if name.endswith("up.weight"))
    matrix[0] = 0
    drafter.int8 = True
    sp.HybridDrafter(drafter).save_pretrained(tmp_path / "first")
    (loaded,) = (hybrid := sp.HybridDrafter.from_pretrained(tmp_path / "first")).drafters
    hybrid.save_pretrained(tmp_path / "second")
    first, second = (hub.read_tensors(tmp_path / folder / FILENAME)[1] for folder in ("first", "second"))
    torch.testing.assert_close(second, first, rtol=0, atol=0)
    assert first[f"0.{name}"].dtype == torch.int8
    for name, tensor in drafter.head.state_dict().items():
        step = tensor.abs().amax(1, keepdim=True) / 127 if first[f"0.{name}"].dtype == torch.int8 else 0
        assert ((loaded.head.state_dict()[name] - tensor).abs() <= 0.65 * step).all()  # with the rounding to fp16


def test_our_names_are_registered_whichever_is_imported_first(tmp_path):
    dlite().save_pretrained(tmp_path)
    assert AutoConfig.from_pretrained(tmp_path).settings() == dlite().head.config.settings()
    code = (
        "import sys, hf_specprefill\n"
        "assert 'torch' not in sys.modules\n"
        "from transformers import AutoConfig\n"
        "from transformers.pipelines import get_supported_tasks\n"
        "assert 'prompt-compression' in get_supported_tasks()\n"
        "print(type(AutoConfig.from_pretrained(sys.argv[1])).__name__)"
    )
    assert subprocess.check_output([sys.executable, "-c", code, tmp_path], text=True) == "DLiteConfig\n"


def test_the_model_card(model, tmp_path):
    model.config.name_or_path = "team/target"
    drafter = train(model, "owl", tmp_path / "head")
    drafter.head.config.training["data"] = "a`b\n<script>"
    drafter.save_pretrained(tmp_path / "head")
    card = ModelCard.load(tmp_path / "head/README.md")
    assert (card.data.base_model, card.data.library_name) == ("team/target", "hf-specprefill")
    measured = drafter.head.config.training["acceptance"]["head"]["tokens_per_pass"]
    assert all(text in card.text for text in ("`a b <script>`", '"learning_rate": 0.01', f"| {measured:.2f} |"))
    (tmp_path / "head/README.md").write_text("Mine.")
    drafter.save_pretrained(tmp_path / "head")
    assert (tmp_path / "head/README.md").read_text() == "Mine."


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("spec.embedding", lambda x: x * torch.nan, "not finite"),
        ("spec.embedding", lambda x: x * 1e9, "overflow"),
        ("head.common", lambda x: x + 300, "outside the vocabulary"),
        ("projs.0.weight", lambda x: x[1:], "projs.0.weight is"),
    ],
)
def test_a_damaged_head_is_refused(name, damage, message, tmp_path):
    owl().save_pretrained(tmp_path)
    header, tensors = hub.read_tensors(tmp_path / FILENAME)
    hub.write_tensors(tmp_path / FILENAME, header, {**tensors, name: damage(tensors[name])})
    with pytest.raises(ValueError, match=message):
        sp.OwlDrafter.from_pretrained(tmp_path)


def test_publishing_and_loading_by_name(model, hub_server, run, tmp_path):
    first = owl().push_to_hub("team/head").rpartition("/")[2]
    dlite().save_pretrained(tmp_path / "saved")
    (tmp_path / "saved/private.txt").write_text("not for the Hub")
    assert hub_server.url in run("publish", tmp_path / "saved", "team/head").out
    files = hub_server.repos["team/head"][-1][1]
    assert set(files) == {FILENAME, "config.json", "README.md"}
    files.update({f"nested/{name}": content for name, content in hub_server.repos["team/head"][0][1].items()})

    options = {**tiny_inputs(6), "max_new_tokens": 30}
    assert sp.enable(model, "team/head").generate(**options, tree_size=12).equal(stock(model, **options))
    assert sp.last_stats(model).by_drafter["dlite"].accepted > 0
    assert (
        sp.OwlDrafter.from_pretrained("team/head", revision=first).head.config.settings()
        == owl().head.config.settings()
    )
    assert sp.load_drafter(model, "team/head", subfolder="nested").drafters[-1].drafter_type == "owl"
    with pytest.raises(ValueError, match="holds a DLiteDrafter, not a OwlDrafter"):
        sp.OwlDrafter.from_pretrained("team/head")
    with pytest.raises(FileNotFoundError, match="team/absent"):
        sp.OwlDrafter.from_pretrained("team/absent")
    hub_server.repos.clear()
    assert sp.DLiteDrafter.from_pretrained("team/head", local_files_only=True).head.config.width == 32


@pytest.mark.parametrize(
    ("kind", "size", "megabytes"), [("owl", "360m", 5), ("dlite", "360m", 7), ("dlite", "1.7b", 9)]
)
def test_the_released_heads_open_and_their_cards_are_current(kind, size, megabytes, tmp_path):
    folder = ROOT / f"model_cards/{kind}-smollm2-{size}-instruct"
    assert sum(path.stat().st_size for path in folder.iterdir()) < megabytes * 1e6
    drafter = StoredDrafter.from_pretrained(folder)
    assert drafter.drafter_type == kind
    drafter.save_pretrained(tmp_path)
    assert (tmp_path / "README.md").read_text() == (folder / "README.md").read_text()


@pytest.mark.parametrize("kept", [0, 1])
def test_states_are_read_by_row_and_an_overwritten_shard_is_an_error(tmp_path, kept):
    (path := tmp_path / "states-0.safetensors").write_bytes(next(ROOT.glob("tests/formats/work-1/st*")).read_bytes())
    os.utime(path, (0, 0))
    examples, whole = Examples(StateStore(tmp_path, {}, [1]), 0), hub.read_tensors(path)[1]["states"]
    places = torch.tensor([11, 3, 4, 3, 0, 7, 5])
    assert examples.states(places, [1]).equal(whole[places])
    path.write_bytes(bytes(kept * path.stat().st_size))
    with pytest.raises(ValueError, match=r"states-0\.safetensors has changed during training"):
        examples.states(places, [1])
    assert whole.any() and examples.tokens.any()


def test_a_work_folder_of_format_1_opens(model):
    folder = ROOT / "tests/formats/work-1"
    examples = Examples(StateStore(folder, {}, [1]), 0)
    assert [len(answer) for _, _, answer in examples.answers] == [4, 4, 4]
    head = OwlHead(sp.OwlConfig(**{**owl().head.config.settings(), "width": 2, "followers": False}))
    materials = Materials(model, examples, sp.Recipe(), torch.device("cpu"))
    (checkpoint,) = folder.glob("owl-*")
    assert Trainer(Accelerator(), plan_stages(materials, head), materials.recipe, checkpoint).run(1) > 0
    assert head.spec_token.equal(hub.read_tensors(checkpoint)[1]["head.spec.embedding"])
