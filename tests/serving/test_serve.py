"""The command `serve`. test_examples.py has a tool call on a real model."""

import socket

import openai
import pytest
from served import served
from servers import chat_model, chat_tokenizer, user
from tiny import TEXT

import hf_specprefill as sp
from hf_specprefill.cli.main import main


def test_a_private_server_of_a_gguf_file_that_compresses(tmp_path, model_folder):
    sizes = {"hidden_size": 64, "intermediate_size": 96, "head_dim": 16, "max_position_embeddings": 400}
    model = chat_model(tokenizer := chat_tokenizer(), **sizes)
    sp.save_gguf(sp.quantize(model, "q8_0"), path := str(tmp_path / "model.gguf"), tokenizer)
    loaded = sp.enable(sp.load_gguf(path)[0], None)
    inputs = tokenizer.apply_chat_template(user(TEXT), add_generation_prompt=True, return_tensors="pt")
    answer = tokenizer.decode(loaded.generate(**inputs, max_new_tokens=30)[0, inputs["input_ids"].shape[1] :])
    with served(path, "--private", "--max-prompt-tokens", 200, "--scorer", model_folder, "--api-key", "key") as url:
        client = openai.OpenAI(base_url=url, api_key="key", max_retries=0)

        def ask(text, **options):
            return client.chat.completions.create(model=path, messages=user(text), **{"max_tokens": 30, **options})

        for reply in (ask(TEXT), ask(TEXT)):
            assert (reply.choices[0].message.content, reply.usage.prompt_tokens_details.cached_tokens) == (answer, 0)
        usage = ask("".join(f"{n}: {TEXT}.\n\n" for n in range(30)) + "Which fox?").usage
        assert usage.prompt_tokens > 400 and usage.compressed_prompt_tokens <= 200 and usage.completion_tokens == 30
        endless = ask(TEXT, max_tokens=10**6)
        assert (endless.usage.total_tokens, endless.choices[0].finish_reason) == (400, "length")
        # Ctrl-C does not wait for answers that are being written.
        unfinished = ask(TEXT, max_tokens=10**6, n=128, stream=True)
        assert next(unfinished)
    unfinished.close()


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("--keep 2", "keep is a share"),
        ("--stable-prefix", "need --keep"),
        ("--prefix-cache lots", "such as 500MB"),
        ("--private --prefix-cache 1GB", "keeps no prefixes"),
        ("--port 0 --drafter {name}/absent", "absent"),
        ("--port 0 --api-key=", "cannot be empty"),
        ("--upstream http://127.0.0.1:1", "need --keep"),
        ("--upstream 127.0.0.1:1 --keep 0.5", "starts with http"),
        ("--upstream http://127.0.0.1:1 --keep 0.5 --quantize q4_0", "runs no model"),
        ("--port {taken}", "cannot listen on 127.0.0.1"),
    ],
)
def test_errors_at_the_start_are_one_line(model_folder, capfd, options, cause):
    name = model_folder
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(SystemExit, match="1"):
        main(["serve", name, *options.format(name=name, taken=taken.getsockname()[1]).split()])
    *before, last = capfd.readouterr().err.splitlines()
    assert last.startswith("error: ") and cause in last
    assert all(line.startswith("Loading") for line in before)


def test_other_machines_are_let_in_only_with_a_key_or_on_request(model_folder, run, monkeypatch):
    """The socket only claims an outside address."""
    monkeypatch.setattr(socket.socket, "getsockname", lambda self: ("192.0.2.1", 8000))
    monkeypatch.setattr("hf_specprefill.serving.server.serve", lambda app, listener: None)
    assert "give --api-key" in run("serve", model_folder, "--port", 0, code=1).err
    for options in (["--api-key", "key"], ["--no-api-key"]):
        assert "Serving" in run("serve", model_folder, "--port", 0, *options).err
