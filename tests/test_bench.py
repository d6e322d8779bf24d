"""`hf-specprefill bench` in each of its modes. The tests of llama.cpp itself run where it is installed."""

import json
import math
import re
import shutil
import sys

import pytest
import torch
from released_files import RELEASED, missing_keys, released_report
from tiny import TEXT, tiny_model
from trained import dlite, owl

import hf_specprefill as sp
from hf_specprefill.engine.cache.state import SequenceState
from hf_specprefill.evaluation import machine, pass_cost, peer, quick, speed_report, sweep, workloads
from hf_specprefill.evaluation.setups import STOCK
from hf_specprefill.evaluation.speed import Benchmark, Run, Settings
from hf_specprefill.evaluation.verdict import verdict
from hf_specprefill.quantisation.gguf_writer import write_gguf
from hf_specprefill.tree import DraftTree

LLAMA3 = {"rope_type": "llama3", "rope_theta": 1e4, "factor": 8.0, "original_max_position_embeddings": 16}
LLAMA3 |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0}


@pytest.fixture(autouse=True)
def small_buffer(monkeypatch):
    monkeypatch.setattr(machine, "_READ_BYTES", 1 << 20)
    monkeypatch.setattr(machine, "_MATRIX_SIZE", 64)


@pytest.fixture
def llama_cpp():
    pytest.importorskip("llama_cpp")


@pytest.fixture
def prompts(tmp_path):
    (path := tmp_path / "prompts.txt").write_text(f"{TEXT} {TEXT}\nthe lazy dog {TEXT}\n")
    return ["--prompts", path, "--max-new-tokens", 20, "--min-new-tokens", 20, "--json", "-"]


def assert_drafted(runs):
    """Equal tokens prove nothing if `ours` fell back to stock generate."""
    ours = [own for own in runs if own["setup"] == "ours"]
    assert ours
    assert all(own["fallback"] is None and own["backend"].startswith("cpu-") for own in ours)
    assert all(own["draft_seconds"] > 0 for own in ours)


def test_bench(run, model_folder, tmp_path):
    prompts = [{"category": group, "prompt": f"{group} {n} {TEXT}"} for n in range(2) for group in ("first", "second")]
    (path := tmp_path / "prompts.jsonl").write_text("".join(json.dumps(prompt) + "\n" for prompt in prompts * 2))
    setups = "stock,lookup,kernels,ours,wrong,suffix+ngram"
    options = ["--prompts", path, "--max-new-tokens", 12, "--setups", setups, "--json", tmp_path / "out.json"]
    table = run("bench", "compare", model_folder, *options).out
    assert "geometric mean" in table
    assert "ours: the same tokens as stock in 4 of 4 rows" in table
    report = json.loads((tmp_path / "out.json").read_text())
    assert [own["setup"] for own in report["runs"]] == setups.split(",") * 4
    for one in report["runs"]:
        is_ours = one["setup"] not in STOCK
        assert (one["backend"].startswith("cpu-"), one["fallback"]) == (is_ours, None)
        assert one["prefilled_tokens"] == (one["prompt_tokens"] if is_ours else None)
    figures = report["summary"]["first"]
    assert figures["ours"]["speedup"] == figures["ours"]["tokens_per_second"] / figures["stock"]["tokens_per_second"]
    assert figures["kernels"]["tokens_per_pass"] == 1
    assert report["bandwidth"] > 0
    assert "passes a second" in table


def test_bench_alone_leads_with_a_verdict(run, roundable_folder, prompts, monkeypatch):
    monkeypatch.setattr(quick, "self_draft_pays", lambda model: True)
    monkeypatch.setattr(quick, "_CLEARLY", math.inf)
    output = run("bench", roundable_folder, *prompts[:2], "--dtype", "bfloat16").out
    assert re.match(r"\d+\.\d times (faster than|as fast as) stock generate", output)
    assert re.search(r"Decode, tokens/s \| stock +\| stock-fp32 \| ours +\| ours-self \| ours-q4_0", output)
    assert "on 2 prompts" in " ".join(output.split())
    assert "cpu-" in output and "fell back" not in output


def test_fp32_is_left_out_where_it_is_clearly_the_slower_stock(run, model_folder, prompts, monkeypatch):
    monkeypatch.setattr(quick.QuickBenchmark, "_seconds_per_token", lambda self, name: 1 + (name == "stock-fp32"))
    output = run("bench", model_folder, *prompts[:2], "--dtype", "bfloat16").out
    assert "| stock " in output and "stock-fp32" not in output
    monkeypatch.setattr(quick, "_SHORT_PROMPT", 10)
    assert "stock-fp32" in run("bench", model_folder, *prompts[:2], "--dtype", "bfloat16").out


def test_the_converted_copies_leave_the_model_as_it_was(tokenizer):
    model = tiny_model(
        hidden_size=64, intermediate_size=96, head_dim=16, dtype=torch.bfloat16, tie_word_embeddings=True
    )
    before = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    benchmark = Benchmark(model, tokenizer, ["stock", "stock-fp32", "ours-q4_0"], Settings())
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    wide = benchmark._models["stock-fp32"]
    assert (wide.dtype, wide.lm_head.weight is wide.model.embed_tokens.weight) == (torch.float32, True)


def test_only_a_model_that_can_be_rounded_is_timed_in_q4_0():
    assert "ours-q4_0" in quick.setups_for(tiny_model("mixtral", hidden_size=64, intermediate_size=96, head_dim=16))
    assert quick.setups_for(tiny_model("gpt2", hidden_size=64)) == ["stock", "ours"]


def test_bench_alone_keeps_to_its_time(run, model_folder, prompts, monkeypatch):
    clock = iter(range(0, 10**6, 100))
    monkeypatch.setattr(quick, "time", type("Clock", (), {"monotonic": lambda: next(clock)}))
    assert "on 1 prompt with answers of up to 24 tokens" in " ".join(
        run("bench", model_folder, *prompts[:2]).out.split()
    )


@pytest.mark.parametrize(
    ("seconds", "expected"),
    [
        (
            {"ours": 2, "ours-self": 1.5, "ours-q4_0": 1},
            r"^3\.0 times faster.*4\.0 times with.*self_draft.*6\.0.*changes",
        ),
        ({"ours": 2, "ours-self": 1.9}, r"^3\.0 times faster.*None of the other settings.*trained head"),
        ({"ours": 12}, r"^0\.5 times as fast as stock"),
        ({"kernels": 2}, r"^$"),
    ],
)
def test_verdicts(model, seconds, expected):
    runs = [Run(name, "only", 5, [[1] * 13], 1.0, own, 13) for name, own in {"stock": 6, **seconds}.items()]
    assert re.search(expected, " ".join(verdict(speed_report.build(model, Settings(), runs)).split()))
    runs[1].setup, runs[1].fallback = "ours", "it is odd"
    assert verdict(speed_report.build(model, Settings(), runs[:2])).startswith("No faster")


@pytest.mark.parametrize("mode", [[], ["compare"]], ids=["verdict", "compare"])
def test_ctrl_c_keeps_the_finished_results(run, model_folder, prompts, monkeypatch, tmp_path, mode):
    measure = Benchmark.measure

    def once(self, batch):
        if self._measured:
            raise KeyboardInterrupt
        return measure(self, batch)

    monkeypatch.setattr(Benchmark, "measure", once)
    saved = ["--json", tmp_path / "out.json", "--setups", "stock,ours"] if mode else []
    captured = run("bench", *mode, model_folder, *prompts[:2], *saved, code=130)
    assert "ours: the same tokens as stock in 1 of 1 rows" in captured.out
    assert "Stopped with these results" in captured.err
    assert not mode or len(json.loads(saved[1].read_text())["runs"]) == 2


def test_a_model_s_folder_may_be_named_like_a_subcommand(run, model_folder, prompts, tmp_path, monkeypatch):
    shutil.copytree(model_folder, tmp_path / "sweep")
    monkeypatch.chdir(tmp_path)
    assert "stock generate" in run("bench", "sweep", *prompts[:2], "--seconds", 1).out


def test_bench_in_batches_and_16_bits(run, model_folder, tmp_path):
    (path := tmp_path / "prompts.txt").write_text("one\n\ntwo two\nthree\n")
    options = ["--prompts", path, "--batch-size", 3, "--max-new-tokens", 6, "--dtype", "bfloat16", "--json", "-"]
    report = json.loads(run("bench", "compare", model_folder, *options).out)
    assert list(report["summary"]["batch of 3"]) == ["stock", "stock-fp32", "kernels", "ours"]
    assert [one["backend"].startswith("cpu-") for one in report["runs"]] == [False, False, True, True]
    assert [len(one["tokens"]) for one in report["runs"]] == [3] * 4
    assert report["runs"][3]["tokens"] == report["runs"][2]["tokens"]


def test_an_end_token_with_the_id_0_ends_its_row(tokenizer):
    model = tiny_model(eos_token_id=0)
    batch = [workloads.Prompt("only", [{"role": "user", "content": text}]) for text in (TEXT, "the lazy dog")]
    first, second = Benchmark(model, tokenizer, ["stock"], Settings(6)).measure(batch)[0].tokens
    model.lm_head.weight.data[0] = 1.001 * model.lm_head.weight.data[first[0]]
    assert first[0] not in second
    assert Benchmark(model, tokenizer, ["stock"], Settings(6)).measure(batch)[0].tokens == [[0], second]


def test_prompt_forms(tmp_path):
    chat = [{"role": role, "content": str(n)} for n, role in enumerate(["user", "assistant"] * 3)]
    records = [
        {"category": "writing", "turns": ["first", "second"]},
        {"before": "x = 1", "instruction_descriptive": "Double it."},
        {"messages": chat},
        {"messages": chat[:5]},
        "bare",
    ]
    (path := tmp_path / "mine.json").write_text(json.dumps(records))
    prompts = workloads.read_prompts(path)
    assert [prompt.group for prompt in prompts] == ["mt_bench", "mine", "mine", "mine", "mine"]
    assert "x = 1\n```\n\nDouble it." in prompts[1].messages[0]["content"]
    assert [prompt.messages[-1]["content"] for prompt in prompts[:1] + prompts[2:]] == ["first", "2", "4", "bare"]


def test_bench_writes_every_released_key(run):
    options = ["--prompts", RELEASED / "prompts.txt", "--per-group", 1, "--max-new-tokens", 6, "--setups", "stock,ours"]
    report = json.loads(run("bench", "compare", RELEASED / "model", *options, "--json", "-").out)
    assert not missing_keys(report, released_report("bench"))


def test_bench_pass_cost(run, monkeypatch):
    small = {
        "vocab_size": 99,
        "hidden_size": 64,
        "intermediate_size": 64,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
    }
    monkeypatch.setattr(pass_cost, "SHAPE", small)
    options = ["bench", "pass-cost", "--contexts", "40,300", "--nodes", "1,7", "--layers", 2, "--baselines", "sdpa"]
    report = json.loads(run(*options, "--json", "-").out)
    assert not missing_keys(report, released_report("pass_cost"))
    rows = report["rows"]
    assert [(row["context"], row["nodes"]) for row in rows] == [(40, 1), (40, 7), (300, 1), (300, 7)]
    assert all(value > 0 for row in rows for value in row.values())
    assert "| share of bandwidth |" in run(*options).out

    compiled = []
    monkeypatch.setattr(torch, "compile", lambda function, **_: compiled.append(function) or function)
    options = ["--contexts", "40", "--nodes", "1", "--layers", 1, "--baselines", "compiled", "--json", "-"]
    (step,) = (report := json.loads(run("bench", "pass-cost", *options).out))["steps"]
    assert all(step[f"{name}_ms"] > 0 for name in ("stock", "compiled", "one_token", "tree"))
    assert (len(compiled), step["captured"]) == (1, False)
    assert "| host ms |" in pass_cost.render(report)

    # The contenders are timed on the same job.
    meter = pass_cost.PassCost(torch.device("cpu"), 2, ["sdpa"])
    meter._engine.extend(state := SequenceState(), list(range(20)))
    with torch.no_grad():
        runs = meter._contenders(state, DraftTree([0, 1, 2, 3], [-1, 0, 0, 1]))
        torch.testing.assert_close(runs["ours"](), runs["sdpa"]()[0], atol=0.02, rtol=0.02)
        torch.testing.assert_close(runs["attention_ours"](), runs["attention_sdpa"]()[0][0], atol=0.02, rtol=0.02)


def test_bench_of_heads_by_context_length(run, model_folder, tmp_path):
    for name, drafter in {"owl": owl(), "dlite": dlite()}.items():
        drafter.save_pretrained(tmp_path / name)
    turns = [{"role": role, "content": TEXT[n : n + 20]} for n in range(20) for role in ("user", "assistant")]
    (tmp_path / "agent.jsonl").write_text(json.dumps({"messages": turns}))
    (tmp_path / "book.txt").write_text(f"{TEXT} " * 30)
    options = ["--prompts", tmp_path / "agent.jsonl", "--document", tmp_path / "book.txt", "--lengths", "150,230"]
    options += ["--drafter", tmp_path / "owl", "--drafter", tmp_path / "dlite", "--per-group", 2, "--tree-size", 8]
    options += ["--setups", "kernels,owl-spec,howl,suffix+dlite", "--max-new-tokens", 8, "--json", "-"]
    apart, shared = (
        json.loads(run("bench", "compare", model_folder, *options, *more).out) for more in ([], ["--share-prefill"])
    )
    assert list(shared["summary"]) == ["document, 150", "agent, 150", "document, 230", "agent, 230"]
    for own in shared["runs"]:
        assert 0.75 < own["prompt_tokens"] / int(own["group"].partition(",")[2]) <= 1
        assert not own["differences"]
    assert [own["tokens"] for own in shared["runs"]] == [own["tokens"] for own in apart["runs"]]
    assert shared["summary"]["agent, 230"]["suffix+dlite"]["draft_milliseconds"] > 0
    assert "needs a --drafter" in run("bench", "compare", model_folder, "--setups", "owl", code=1).err


@pytest.mark.parametrize("more", [[], ["--share-prefill"]], ids=["apart", "shared"])
def test_stock_drafting_gives_stock_tokens(run, model_folder, prompts, more):
    setups = ["--setups", "stock,lookup,assistant,ours", "--assistant", model_folder]
    report = json.loads(run("bench", "compare", model_folder, *prompts, *setups, *more).out)
    assert all(len(own["tokens"][0]) == 20 and not own["differences"] for own in report["runs"])
    assert report["summary"]["prompts"]["assistant"]["tokens_per_pass"] > 1
    assert_drafted(report["runs"])


def test_a_shared_prefill_is_widened_for_fp32(run, model_folder, prompts):
    options = ["--setups", "stock,stock-fp32,kernels,ours", "--dtype", "bfloat16", "--share-prefill"]
    runs = json.loads(run("bench", "compare", model_folder, *prompts, *options).out)["runs"]
    assert runs[2]["tokens"] == runs[3]["tokens"]
    assert len(runs[1]["tokens"][0]) == 20
    assert_drafted(runs)


def test_sampling_with_top_p(run, model_folder, prompts):
    def tokens(*more):
        runs = json.loads(run("bench", "compare", model_folder, *prompts, "--setups", "stock,ours", *more).out)["runs"]
        assert runs[0]["tokens"] == runs[1]["tokens"]
        assert_drafted(runs)
        return runs[0]["tokens"]

    assert tokens("--temperature", 2, "--top-p", 0) == tokens() != tokens("--temperature", 2)


@pytest.mark.download
def test_a_compressed_request_reads_less(run, tokenizer, prompts, tmp_path):
    for part in (tiny_model(max_position_embeddings=8192), tokenizer):
        part.save_pretrained(tmp_path / "long")
    prompts[1].write_text(json.dumps({"prompt": "".join(f"{n}: {TEXT}.\n\n" for n in range(50)) + "Who is lazy?"}))
    output = run("bench", "compare", tmp_path / "long", *prompts, "--setups", "ours,compressed", "--keep", 0.2).out
    whole, compressed = json.loads(output)["runs"]
    assert compressed["prefilled_tokens"] < 0.4 * whole["prefilled_tokens"]


def test_ratios_are_against_the_best_of_each_kind(model):
    seconds = {"stock": 8, "stock-fp32": 6, "lookup": 1, "llama.cpp": 4, "llama.cpp-lookup2": 3, "ours": 2}
    runs = [Run(name, "only", 5, [[1] * 13], 1.0, own, 13) for name, own in seconds.items()]
    figures = speed_report.build(model, Settings(), runs)["summary"]["only"]["ours"]
    assert (figures["speedup"], figures["against_llama_cpp"], figures["request_seconds"]) == (3, 1.5, 3)


def test_sweep(run, model_folder):
    options = ["bench", "sweep", model_folder, "20,100", "--nodes", "1,5", "--setups", "stock,stock-fp32"]
    report = json.loads(run(*options, "--json", "-").out)
    assert [(row["context"], row["tokens"]) for row in report["passes"]] == [(20, 1), (20, 5), (100, 1), (100, 5)]
    assert all(list(row["tokens_per_second"]) == ["stock", "stock-fp32", "ours"] for row in report["prefills"])
    short, _, long, _ = (row["least_seconds"] * row["bandwidth"] for row in report["passes"])
    assert long - short == pytest.approx(80 * 2 * 2 * 2 * 12 * 4)  # tokens, layers, keys and values, heads, size, bytes
    weights = 2 * (2 * 48 * 48 + 2 * 24 * 48 + 3 * 72 * 48) + 300 * 48
    assert report["passes"][1]["flops"]["ours"] * report["passes"][1]["seconds"]["ours"] == pytest.approx(10 * weights)
    prefill, first_layer = report["prefills"][0], (weights - 300 * 48) / 2
    assert prefill["flops"]["ours"] == pytest.approx(2 * first_layer * prefill["tokens_per_second"]["ours"])
    assert prefill["flops"]["peak"] > 0
    assert "peak, GFLOPS" in sweep.render(report)
    assert not missing_keys(report, released_report("sweep"))
    assert "5 after 100" in sweep.render(report)


@pytest.mark.slow
def test_peak_memory_is_each_set_up_s_own(run, model_folder, prompts):
    ballast = torch.ones(1 << 28)
    report = json.loads(run("bench", "compare", model_folder, *prompts, "--memory", "--setups", "kernels").out)
    assert 1e8 < report["peak_bytes"]["kernels"] < ballast.nbytes
    assert missing_keys(report, released_report("memory")) == ["/peak_bytes/stock", "/peak_bytes/ours"]  # not asked for


@pytest.mark.parametrize(
    ("options", "word"),
    [
        ("compare --setups assistant", "--assistant"),
        ("compare --setups compressed", "--keep"),
        ("sweep 300", "window"),
        ("sweep 0", "from 1"),
        ("sweep 30 --setups lookup", "not lookup"),
        ("compare --memory --setups llama.cpp", "leaves out"),
        ("compare --top-p 0.9", "--temperature"),
        ("compare --min-new-tokens 500", "exceed"),
    ],
)
def test_refusals(run, model_folder, options, word):
    mode, *options = options.split()
    assert word in run("bench", mode, model_folder, *options, code=1).err


def test_gguf_holds_the_weights_with_neighbours_paired(model, tmp_path):
    gguf = pytest.importorskip("gguf")
    write_gguf(model, tmp_path / "model.gguf", matrices=torch.float16)
    tensors = {one.name: torch.tensor(one.data) for one in gguf.GGUFReader(tmp_path / "model.gguf").tensors}
    assert sum(math.prod(one.shape) for one in tensors.values()) == model.num_parameters()
    heads = model.model.layers[1].self_attn
    assert torch.equal(tensors["blk.1.attn_v.weight"], heads.v_proj.weight.half())
    assert torch.equal(tensors["blk.1.attn_k.weight"][12:16], heads.k_proj.weight[[12, 18, 13, 19]].half())
    assert "model types" in peer.obstacle(tiny_model("gpt2"))
    assert "sliding" in peer.obstacle(tiny_model("mistral", sliding_window=8))


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {"tie_word_embeddings": True}),
        ("llama", {"rope_parameters": LLAMA3}),
        ("mistral", {"sliding_window": None}),
        ("qwen2", {}),
        ("qwen3", {}),
    ],
)
def test_llama_cpp_computes_the_same_model(llama_cpp, family, settings):
    model, tokens = tiny_model(family, **settings), list(range(1, 60))
    engine = peer.LlamaCpp(model, 100)
    engine.hold([*tokens[:30], 7, 7])
    engine.hold(tokens)
    expected = model(torch.tensor([tokens])).logits[0, -1]
    assert (torch.from_numpy(engine.logits(-1)) - expected).norm() < 0.03 * expected.norm()


def test_llama_cpp_with_other_logits_is_refused(llama_cpp, model, monkeypatch):
    write = peer.write_gguf
    monkeypatch.setattr(peer, "write_gguf", lambda _, path, **options: write(tiny_model(seed=1), path, **options))
    with pytest.raises(ValueError, match="other logits"):
        peer.LlamaCpp(model, 100)


def test_llama_cpp_s_lookup_accepts_drafts_and_changes_no_token(llama_cpp):
    engine = peer.LlamaCpp(tiny_model(initializer_range=0.02, tie_word_embeddings=True), 100)
    passes = {}
    for lookup in (0, 2, 10):
        engine.rewind(0)
        passes[lookup] = list(engine.generate([5, 6, 7], lookup, [], {"do_sample": False, "max_new_tokens": 40}, 0))
    assert all([token for new in own for token in new] == [new[0] for new in passes[0]] for own in passes.values())
    assert len(passes[10]) <= len(passes[2]) < len(passes[0]) == 40


@pytest.mark.parametrize("more", [[], ["--share-prefill", "--temperature", 0.7]], ids=["greedy", "sampled"])
def test_llama_cpp_is_timed_where_it_is_installed(llama_cpp, run, model_folder, prompts, more):
    figures = json.loads(run("bench", "compare", model_folder, *prompts, *more).out)["summary"]["prompts"]
    assert max(figures[name]["against_llama_cpp"] for name in peer.LOOKUPS) == 1
    assert "| llama.cpp | llama.cpp-flash |" in run("bench", "sweep", model_folder, 20).out


@pytest.fixture
def roundable_folder(tmp_path, tokenizer):
    tiny_model(hidden_size=64, intermediate_size=96, head_dim=16).save_pretrained(folder := tmp_path / "model")
    tokenizer.save_pretrained(folder)
    return folder


def test_self_drafting_is_compared_with_the_kernels_and_our_q4_0_with_nothing(run, roundable_folder, prompts):
    setups = ["--setups", "kernels,default+self,ours-q4_0", "--share-prefill"]
    _, drafted, rounded = json.loads(run("bench", "compare", roundable_folder, *prompts, *setups).out)["runs"][:3]
    assert (drafted["compared_with"], drafted["differences"]) == ("kernels", [])
    assert drafted["passes"] < 15
    assert (rounded["compared_with"], rounded["fallback"]) == (None, None)
    assert rounded["tokens"] != drafted["tokens"]


def test_llama_cpp_in_q4_0_is_a_rival_of_its_own(llama_cpp, run, roundable_folder, prompts):
    setups = ["--setups", "llama.cpp,llama.cpp-q4_0,llama.cpp-q4_0-lookup2"]
    report = json.loads(run("bench", "compare", roundable_folder, *prompts, *setups).out)
    figures, (whole, rounded, _) = report["summary"]["prompts"], report["runs"][:3]
    assert figures["llama.cpp"]["against_llama_cpp"] == 1
    assert max(own["against_llama_cpp_q4_0"] for name, own in figures.items() if name in peer.Q4_LOOKUPS) == 1
    assert rounded["tokens"] != whole["tokens"]


def test_llama_cpp_s_absence_names_the_extra(run, model_folder, prompts, monkeypatch):
    monkeypatch.setitem(sys.modules, "llama_cpp", None)
    assert "[llama-cpp]" in run("bench", "compare", model_folder, *prompts, "--setups", "llama.cpp", code=1).err


@pytest.mark.parametrize("is_packed", [False, True])
def test_a_token_counts_only_for_the_experts_that_it_reaches(is_packed):
    sizes = {"hidden_size": 64, "head_dim": 16}
    mixture, dense = tiny_model("mixtral", intermediate_size=32, **sizes), tiny_model(intermediate_size=2 * 32, **sizes)
    if is_packed:
        mixture, dense = sp.quantize(mixture, "q8_0"), sp.quantize(dense, "q8_0")
    routers = sum(layer.mlp.gate.weight.nbytes for layer in mixture.model.layers)
    assert machine.weight_bytes(mixture) == machine.weight_bytes(dense) + routers
    assert machine.token_operations(mixture) == machine.token_operations(dense) > machine.prefill_operations(mixture)
    assert machine.prefill_operations(mixture) == 2 * 64 * (64 + 32 + 32 + 64 + 3 * 64)
