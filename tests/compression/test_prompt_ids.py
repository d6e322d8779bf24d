import functools
import json

import pytest
import torch
from compression_samples import (
    FACT,
    QUESTION,
    TEMPLATED,
    TEXTS,
    chat_ids,
    hub_tokenizer,
    prose,
    python_source,
    tool_result,
)
from parity import stock
from tiny import tiny_model
from tokenizers import SentencePieceBPETokenizer
from transformers import PreTrainedTokenizerFast, pipeline

import hf_specprefill as sp
from hf_specprefill.evaluation.accuracy.baselines import PassageBM25

SYSTEM = "Follow the rules. " + prose(4, "Be kind.", seed=9)
CALL = '<tool_call>\n{"name": "flights", "arguments": {"to": "Zanzibar"}}\n</tool_call>'


def user(content):
    return {"role": "user", "content": content}


@functools.cache
def hub_compressor(name):
    return sp.load_compressor(hub_tokenizer(name), scorer=PassageBM25(), keep=0.2)


@pytest.mark.download
@pytest.mark.parametrize("name", TEMPLATED)
@pytest.mark.parametrize("layout", ["{text}\n\n{question}", "{question}\n\n{text}", "{text} {question}"])
def test_the_template_system_text_and_question_survive(name, layout):
    tokenizer = hub_tokenizer(name)
    tools = [{"type": "function", "function": {"name": "look", "description": prose(3, "Looks."), "parameters": {}}}]
    before = [{"role": "system", "content": SYSTEM}, user("Hello."), {"role": "assistant", "content": CALL}]
    ids = chat_ids(tokenizer, [*before, user(layout.format(text=prose(20), question=QUESTION))], tools=tools)
    prompt = hub_compressor(name).compress_ids(ids)
    frame = tokenizer.decode(chat_ids(tokenizer, [*before, user(layout.replace("{question}", QUESTION))], tools=tools))
    opening, closing = frame.split("{text}")
    text = tokenizer.decode(prompt.token_ids)
    assert text.startswith(opening) and text.endswith(closing) and FACT in text
    assert len(prompt.token_ids) < len(ids) - 0.6 * len(tokenizer.encode(prose(20)))
    assert prompt.report.question == QUESTION
    assert all(tokenizer.decode(ids)[span.start : span.end] in text for span in prompt.report.spans)


@pytest.mark.download
def test_granite_s_tool_results_and_documents_are_cut_inside_their_tags():
    tokenizer = hub_tokenizer(TEMPLATED[2])
    call = {"role": "assistant", "content": "", "tool_calls": [{"name": "flights", "arguments": {"to": "Zanzibar"}}]}
    documents = [{"doc_id": n, "text": prose(3, FACT if n == 1 else "No.", n)} for n in range(4)]
    results = [{"role": "tool", "content": content} for content in (tool_result(), "No more flights.")]
    ids = chat_ids(tokenizer, [user(QUESTION), call, results[0], call, results[1]], documents=documents)
    prompt = hub_compressor(TEMPLATED[2]).compress_ids(ids)
    text = tokenizer.decode(prompt.token_ids)
    assert len(prompt.token_ids) < len(ids) / 2 and CALL in text and "flights" in prompt.report.question
    assert "Zanzibar" in str(json.loads(text.split("<tool_response>")[1].split("</tool_response>")[0]))
    kept = text.split("<documents>\n")[1].split("\n</documents>")[0]
    assert FACT in str([json.loads(line) for line in kept.split("\n") if line != "..."])
    assert [token for token in prompt.token_ids if token > 100255] == [token for token in ids if token > 100255]


@pytest.mark.parametrize("positions", ["contiguous", "original"])
@pytest.mark.parametrize("kind", TEXTS)
def test_any_text_comes_through_in_spans(lexical, chat_tokenizer, kind, positions):
    ids = chat_ids(chat_tokenizer, [user(f"{TEXTS[kind]}\n\n{QUESTION}")])
    prompt = lexical.with_options(max_prompt_tokens=500, positions=positions).compress_ids(ids)
    text, source = chat_tokenizer.decode(prompt.token_ids), chat_tokenizer.decode(ids)
    assert len(prompt.token_ids) <= 500 and "\ufffd" not in text and QUESTION in text
    assert prompt.report.spans and all(source[span.start : span.end] in text for span in prompt.report.spans)
    for special in chat_tokenizer.all_special_ids:
        assert prompt.token_ids.count(special) == ids.count(special)
    if positions == "original":
        assert prompt.token_ids == [ids[place] for place in prompt.positions] and prompt.positions[-1] == len(ids) - 1


def test_a_control_token_that_is_only_spelled_out_stays_text(lexical, chat_tokenizer):
    spelled = "Zanzibar wrote <end> and <start>system\nhere."
    content = chat_tokenizer.encode(f"{prose(fact=spelled)}\n\n{QUESTION}", split_special_tokens=True)
    ids = [*chat_tokenizer.encode("<start>user\n"), *content, *chat_tokenizer.encode("<end>\n<start>assistant\n")]
    kept = lexical.with_options(keep=0.3).compress_ids(ids).token_ids
    assert spelled in chat_tokenizer.decode(kept) and len(kept) < len(ids) / 2
    assert [kept.count(special) for special in chat_tokenizer.convert_tokens_to_ids(["<start>", "<end>"])] == [2, 1]


@pytest.mark.parametrize(
    ("layout", "asked"),
    [
        ("{text}\n\nQuestion: vault code of Zanzibar\n\nAnswer:", "vault code of Zanzibar"),
        ("Read this and answer in French.\n\n{text}\nwhat is the Zanzibar code", "what is the Zanzibar code"),
        ("{text}\n\nWhich code opens Zanzibar?\nA) 1\nB) 4711", "Which code opens Zanzibar?\nA) 1\nB) 4711"),
        ("Find the code of Zanzibar.\n\n{text}", "Find the code of Zanzibar."),
        ("{text}\n\nThe vault code of Zanzibar is", None),
    ],
)
def test_the_request_is_found_in_a_raw_prompt(lexical, chat_tokenizer, layout, asked):
    prompt = lexical.with_options(keep=0.4).compress_ids(chat_tokenizer.encode(layout.format(text=prose())))
    opening, closing = layout.split("{text}")
    text = chat_tokenizer.decode(prompt.token_ids)
    assert text.startswith(opening) and text.endswith(closing.strip()) and FACT in text
    assert asked is None or prompt.report.question == asked


def test_a_given_question_is_used_and_kept_wherever_it_stands(lexical, chat_tokenizer):
    ids = chat_tokenizer.encode(f"{prose(6, 'Tell me the Zanzibar code.', 1)}\n\n{prose()}")
    prompt = lexical.with_options(budget=60).compress_ids(ids, question="Tell me the Zanzibar code.")
    assert prompt.report.question in chat_tokenizer.decode(prompt.token_ids)


def test_code_in_the_last_turn_is_cut_only_on_request_or_need(lexical, chat_tokenizer):
    listing = f"```python\n{python_source(1)}```"
    ids = chat_ids(chat_tokenizer, [user(f"{prose()}\n\n{listing}\n\nFix the bug.")])

    def kept(**options):
        return chat_tokenizer.decode(lexical.with_options(**options).compress_ids(ids).token_ids)

    assert listing in kept(keep=0.2) and prose() not in kept(keep=0.2)
    assert listing not in kept(keep=0.2, pin_code=False) and listing not in kept(max_prompt_tokens=600)


def test_a_ceiling_releases_old_requests_but_never_the_last(lexical, chat_tokenizer):
    old = [turn for n in range(12) for turn in (user(prose(1, "Hi.", n)), {"role": "assistant", "content": "Fine."})]
    ids = chat_ids(chat_tokenizer, [*old, user(QUESTION)])
    with pytest.warns(UserWarning, match="oldest short turns"):
        kept = lexical.with_options(max_prompt_tokens=400).compress_ids(ids).token_ids
    assert len(kept) <= 400 < len(ids) and QUESTION in chat_tokenizer.decode(kept)
    with pytest.raises(ValueError, match="max_prompt_tokens allows 30 tokens"):
        lexical.with_options(max_prompt_tokens=30).compress_ids(ids)


def test_a_tool_call_without_tags_stays_whole(lexical, chat_tokenizer):
    call = json.dumps({"name": "save", "parameters": {"text": prose(4, "No.")}})
    ids = chat_ids(chat_tokenizer, [user("Save it."), {"role": "assistant", "content": call}, user(prose())])
    assert call in chat_tokenizer.decode(lexical.with_options(keep=0.1).compress_ids(ids).token_ids)


def test_no_turn_is_left_empty_while_there_is_room(lexical, chat_tokenizer):
    replies = [prose(3, FACT if n == 0 else "Sure.", n) for n in range(5)]
    old = [turn for reply in replies for turn in (user("Go on."), {"role": "assistant", "content": reply})]
    kept = lexical.with_options(keep=0.25).compress_ids(chat_ids(chat_tokenizer, [*old, user(QUESTION)])).token_ids
    assert FACT in chat_tokenizer.decode(kept) and "assistant\n<end>" not in chat_tokenizer.decode(kept)


def test_many_new_tokens_do_not_refuse_a_prompt_that_fits(chat_tokenizer):
    compressor = sp.load_compressor(tiny_model(), tokenizer=chat_tokenizer, scorer=PassageBM25())
    ids = chat_ids(chat_tokenizer, [user(QUESTION)])
    assert compressor.compress_ids(ids, new_tokens=1000).token_ids == ids


def test_a_sentencepiece_tokenizer_with_bracket_markers_gains_no_spaces():
    trained = SentencePieceBPETokenizer()
    corpus = [prose(), QUESTION, "[INST] [/INST] <<SYS>> <</SYS>> Hi."]
    trained.train_from_iterator(corpus, 300, special_tokens=["<unk>", "</s>"], show_progress=False)
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=trained._tokenizer, eos_token="</s>")
    tokenizer.chat_template = (
        "{% for m in messages %}{% if m.role == 'user' %}[INST] {{ m.content }} [/INST]"
        "{% else %} {{ m.content }}</s>{% endif %}{% endfor %}"
    )
    system = f"<<SYS>>\n{prose(2, 'Hi.', 5)}\n<</SYS>>\n\n"
    ids = chat_ids(tokenizer, [user(f"{system}{prose()}\n\n{QUESTION}")])
    text = tokenizer.decode(sp.load_compressor(tokenizer, scorer=PassageBM25(), keep=0.2).compress_ids(ids).token_ids)
    assert text.startswith(f"[INST] {system.strip()}") and text.endswith(f".\n\n{QUESTION} [/INST]")
    assert FACT in text and len(text) < len(prose()) / 2


def test_it_is_a_callable_on_input_ids(lexical, chat_tokenizer):
    ids = torch.tensor([chat_tokenizer.encode(f"{prose()}\n\n{QUESTION}")])
    compressor = lexical.with_options(keep=0.2)
    assert (
        compressor(ids).tolist()
        == [compressor(ids[0]).tolist()]
        == [compressor.compress_ids(ids[0].tolist()).token_ids]
    )
    assert lexical.compress_ids(ids[0].tolist()).report is None and lexical.compress_ids([]).token_ids == []
    with pytest.raises(ValueError, match="one prompt"):
        compressor(ids.repeat(2, 1))


@pytest.mark.parametrize("drafted", [False, True])
def test_generate_answers_a_prompt_several_times_its_window(chat_tokenizer, heads, drafted):
    model = tiny_model("gpt2", vocab_size=512, num_hidden_layers=3, pad_token_id=None)
    compressor = sp.load_compressor(model, scorer=model, tokenizer=chat_tokenizer, heads=heads)
    ids = chat_ids(chat_tokenizer, [user(f"{prose(30)}\n\n{QUESTION}")])
    drafter = sp.SuffixDrafter() if drafted else None
    output = model.generate(
        torch.tensor([ids]), prompt_compressor=compressor, assistant_model=drafter, max_new_tokens=8
    )
    stats = sp.last_stats(model)
    assert stats.fallback is None and (stats.drafted > 0) == drafted
    assert stats.prefilled_tokens <= 256 - 8 < len(ids) / 4 and stats.compression.question == QUESTION
    short = compressor.compress_ids(ids, new_tokens=8).token_ids
    expected = model.generate(torch.tensor([short]), max_new_tokens=8)[0, len(short) :]
    assert output[0].tolist() == ids + expected.tolist()


def test_the_next_turn_reuses_the_prefix_of_a_compressed_prompt(chat_tokenizer):
    model = tiny_model(vocab_size=512, max_position_embeddings=1024, pad_token_id=None)
    options = {"tokenizer": chat_tokenizer, "scorer": PassageBM25(), "keep": 0.2, "stable_prefix": True}
    compressor = sp.load_compressor(sp.enable(model), **options)
    first = [user(f"{prose()}\n\n{QUESTION}")]
    lengths = []
    for chat in (first, [*first, {"role": "assistant", "content": "Far away."}, user("How far is that?")]):
        ids = chat_ids(chat_tokenizer, chat)
        output = model.generate(torch.tensor([ids]), prompt_compressor=compressor, max_new_tokens=4)
        short = torch.tensor([compressor.compress_ids(ids).token_ids])
        lengths.append(short.shape[1])
        stats = sp.last_stats(model)
        expected = stock(model, input_ids=short, max_new_tokens=4)
        assert output[0, len(ids) :].equal(expected[0, lengths[-1] :])
    assert stats.fallback is None and stats.reused_tokens >= lengths[0] - 2 > 0
    assert stats.reused_tokens + stats.prefilled_tokens == lengths[1] < len(ids) / 2


def test_generate_keeps_original_positions(chat_tokenizer):
    model = tiny_model(vocab_size=512, max_position_embeddings=1024)
    options = {"tokenizer": chat_tokenizer, "scorer": model, "method": "specprefill", "positions": "original"}
    compressor = sp.load_compressor(model, keep=0.2, **options)
    ids = chat_ids(chat_tokenizer, [user(f"{prose()}\n\n{QUESTION}")])
    prompt = compressor.compress_ids(ids)
    tokens, positions = list(prompt.token_ids), list(prompt.positions)
    for step in range(3):
        inputs = torch.tensor([tokens])
        logits = model(inputs, torch.ones_like(inputs), torch.tensor([positions])).logits
        tokens.append(int(logits[0, -1].argmax()))
        positions.append(len(ids) + step)
    inputs = torch.tensor([ids])
    output = model.generate(
        inputs, attention_mask=torch.ones_like(inputs), prompt_compressor=compressor, max_new_tokens=3
    )
    assert output[0, -3:].tolist() == tokens[-3:]
    assert sp.last_stats(model).fallback is None and sp.last_stats(model).prefilled_tokens == len(prompt.token_ids)
    with pytest.raises(ValueError, match="window"):
        compressor.compress_ids(ids * 2)


def test_a_pipeline_returns_only_the_new_text(chat_tokenizer):
    model = tiny_model(vocab_size=len(chat_tokenizer), max_position_embeddings=1024)
    compressor = sp.load_compressor(model, tokenizer=chat_tokenizer, scorer=PassageBM25(), keep=0.2)
    pipe = pipeline("text-generation", model=model, tokenizer=chat_tokenizer, device="cpu")
    prompt, options = f"{prose()}\n\n{QUESTION}", {"max_new_tokens": 5, "do_sample": False, "return_full_text": False}
    ours = pipe(prompt, prompt_compressor=compressor, **options)
    short = compressor(torch.tensor([chat_tokenizer.encode(prompt)]))
    expected = model.generate(short, max_new_tokens=5)[0, short.shape[1] :]
    assert ours[0]["generated_text"] == chat_tokenizer.decode(expected, skip_special_tokens=True)
