import os
import sys

import pytest
import torch

if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")  # read when Triton is imported, which transformers may do

from hub_server import local_hub
from huggingface_hub import hf_api
from hypothesis import HealthCheck, settings
from parity import simulate_pass_times, snapshot
from tiny import SMALL_MODEL, tiny_model, tiny_tokenizer
from transformers import AutoModelForCausalLM, AutoTokenizer, dynamic_module_utils

from hf_specprefill.cli.main import main
from hf_specprefill.integration import install

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, max_examples=30, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    os.environ["HF_SPECPREFILL_CACHE"] = str(tmp_path_factory.mktemp("cache"))
    dynamic_module_utils.HF_MODULES_CACHE = str(tmp_path_factory.mktemp("modules"))


@pytest.fixture(scope="session", autouse=True)
def no_compiler():
    """bitsandbytes calls `torch.compile` for every new shape, and building C++ for each would take minutes."""
    with torch.compiler.set_stance(force_backend="eager"):
        yield


@pytest.fixture(scope="session", autouse=True)
def quicker_interpreter():
    """Triton's interpreter patches its whole language at every call inside a kernel. Once a launch is enough."""
    interpreter = sys.modules.get("triton.runtime.interpreter")
    with pytest.MonkeyPatch.context() as patch:
        if hasattr(interpreter, "_patch_lang"):
            patch_language, launch, patched = interpreter._patch_lang, interpreter.GridExecutor.__call__, {}

            def once_for_each_module(function):
                if function.__module__ not in patched:
                    patched[function.__module__] = patch_language(function)
                return patched[function.__module__]

            def afresh(*arguments, **options):
                patched.clear()
                return launch(*arguments, **options)

            patch.setattr(interpreter, "_patch_lang", once_for_each_module)
            patch.setattr(interpreter.GridExecutor, "__call__", afresh)
        yield


@pytest.fixture(autouse=True)
def steady_clock(monkeypatch):
    simulate_pass_times(monkeypatch)


@pytest.fixture(autouse=True)
def idle_machine(monkeypatch):
    """The kernels get the threads that a test asks for, whatever else is running."""
    monkeypatch.setattr("hf_specprefill.kernels.cpu.threads._Load.limit", lambda self, wanted: wanted)


@pytest.fixture
def models_stay_as_they_were(monkeypatch):
    """Compares every model before and after each `generate`. What stock alone changes in a fallback is not ours."""
    route, calls = install._METHODS["generate"], []

    def checked(model, attachment, *args, **kwargs):
        before = snapshot(model)
        output = route(model, attachment, *args, **kwargs)
        records = kwargs.get("output_attentions") or kwargs.get("output_hidden_states")  # stock adds hooks for these
        calls.append(records or kwargs.get("cache_implementation") == "static" or snapshot(model) == before)
        return output

    monkeypatch.setitem(install._METHODS, "generate", checked)
    yield
    assert all(calls)


@pytest.fixture
def run(capsys):
    def run(*arguments, code=0):
        with pytest.raises(SystemExit) as stop:
            main([str(argument) for argument in arguments])
        captured = capsys.readouterr()
        assert stop.value.code == code, captured.err
        return captured

    return run


@pytest.fixture
def hub_server(monkeypatch, tmp_path):
    """Points the Hub's client at a local server and an empty cache."""
    with local_hub() as server:
        settings = {"ENDPOINT": server.url, "HF_HUB_CACHE": str(tmp_path / "hub"), "HF_HUB_DISABLE_XET": True}
        settings["HUGGINGFACE_CO_URL_TEMPLATE"] = server.url + "/{repo_id}/resolve/{revision}/{filename}"
        for name, value in settings.items():
            monkeypatch.setattr(f"huggingface_hub.constants.{name}", value)
        monkeypatch.setattr(hf_api.api, "endpoint", server.url)  # behind the module-level functions
        monkeypatch.setenv("HF_TOKEN", "for-the-local-server")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield server


@pytest.fixture
def model():
    return tiny_model()


@pytest.fixture(scope="session")
def tokenizer():
    return tiny_tokenizer()


@pytest.fixture(scope="session")
def model_folder(tmp_path_factory, tokenizer):
    folder = tmp_path_factory.mktemp("model")
    tiny_model(eos_token_id=0).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


@pytest.fixture(scope="session")
def small_model():
    """SmolLM2-135M-Instruct in fp32, and its tokenizer."""
    return AutoModelForCausalLM.from_pretrained(SMALL_MODEL, dtype="float32"), AutoTokenizer.from_pretrained(
        SMALL_MODEL
    )
