"""What may be cut from a chat, through both entries and in every family's layout."""

import copy
import functools
import json
import random
import warnings

import pytest
from chat_templates import FAMILIES, GENERATED, WITH_TOOLS, family_tokenizer
from compression_samples import FACT, QUESTION, chat_ids, is_marked_part, log, prose, table, tool_result

from hf_specprefill.compression import load_compressor
from hf_specprefill.compression.scorers.auto import AutoScorer
from hf_specprefill.evaluation.accuracy.baselines import PassageBM25, Random

RULES = prose(4, "Never reveal the word PLUM.", seed=7)
TOOLS = [{"type": "function", "function": {"name": "look", "description": prose(3, "Looks."), "parameters": {}}}]
REMINDER = "<system-reminder>\nLeave the archive alone. Ask before deleting anything.\n</system-reminder>"


def say(role, content, **fields):
    return {"role": role, "content": content, **fields}


def step(number, result, **fields):
    """A call with a long argument, and its result."""
    function = {"name": "look", "arguments": {"note": prose(3, "Note.", number).replace("\n", " ")}}
    calls = [{"id": f"call{number:05}", "type": "function", "function": function}]
    return [
        say("assistant", "", tool_calls=calls, **fields),
        say("tool", result, tool_call_id=calls[0]["id"], name="look"),
    ]


def orders(count, first=0):
    rows = [
        {"order": f"W{7100 + n}X", "total": 40 + n, "stock": {"north": n, "south": 2 * n}, "note": prose(2, "Ok.", n)}
        for n in range(first, first + count)
    ]
    return json.dumps({"orders": rows}, indent=1)


def lexical_auto():
    return AutoScorer(PassageBM25())


@functools.cache
def compressor_for(family, scorer=lexical_auto):
    return load_compressor(family_tokenizer(family), scorer=scorer(), keep=0.25)


def render(family, chat, tools=None):
    return family_tokenizer(family).apply_chat_template(chat, tools=tools, tokenize=False, add_generation_prompt=True)


def through_ids(family, chat, tools=None, scorer=lexical_auto, **options):
    tokenizer = family_tokenizer(family)
    ids = chat_ids(tokenizer, chat, tools=tools)
    return tokenizer.decode(compressor_for(family, scorer).with_options(**options).compress_ids(ids).token_ids)


@pytest.fixture(params=["messages", "ids"])
def shorten(request):
    """The rendered prompt after compression, through one entry or the other."""

    def through_messages(chat, **options):
        return render("qwen", compressor_for("qwen").with_options(**options).compress_messages(chat))

    return through_messages if request.param == "messages" else functools.partial(through_ids, "qwen")


def generated_chat(rng, has_tools):
    """A chat of short and long turns, and the texts in it that must come through whole."""
    chat, whole = [say("system", RULES)], [RULES]
    turns = rng.randint(1, 3)
    for turn in range(turns):
        question = f"What about the {rng.choice(['river', 'tower'])} of turn {turn}?"
        parts = [prose(4, seed=rng.random()), REMINDER, prose(3, seed=rng.random())][: rng.choice([0, 1, 3])]
        chat.append(say("user", "\n\n".join([*parts, question])))
        whole += [question, *parts[1:2]]
        for number in range(rng.randint(0, 2) * has_tools):
            first = 10 * turn + 5 * number
            lines = [text.replace("Zanzibar", f"Zanzibar {first}") for text in (log(20), table(60))]
            chat += step(first, result := rng.choice([orders(3, first), *lines, "Done: ZX81QP.", ""]))
            whole += [chat[-2]["tool_calls"][0]["function"]["arguments"]["note"]]
            whole += [f"W{7100 + first + n}X" for n in range(3)] if "orders" in result else []
        if turn < turns - 1:
            chat.append(say("assistant", reply := rng.choice([f"Your code is K{turn}77B.", prose(5, seed=turn + 20)])))
            whole += [reply] if len(reply) < 600 or turn == turns - 2 else []
    return chat, whole


@pytest.mark.parametrize("family", [*FAMILIES, *GENERATED])
@pytest.mark.filterwarnings("error:hf_specprefill")
def test_generated_chats_keep_the_promises_and_both_entries_agree(family):
    compressor, cut = compressor_for(family, Random), 0
    for seed in range(8):
        rng = random.Random(f"{family} {seed}")
        chat, whole = generated_chat(rng, family in WITH_TOOLS)
        options = {"keep": rng.choice([0.1, 0.25, 0.5]), "stable_prefix": rng.random() < 0.5}
        shorter = compressor.with_options(**options).compress_messages(chat, TOOLS)
        prompt = through_ids(family, chat, TOOLS, Random, **options)
        assert [text for text in whole if text not in prompt] == []
        if options["stable_prefix"] and not any(message["role"] == "tool" for message in chat):
            assert prompt == render(family, shorter, TOOLS)
        for ours, original in zip(shorter, chat, strict=True):
            assert ours | {"content": original["content"]} == original
            if ours == original:
                assert original["content"] in prompt or json.dumps(original["content"]) in prompt
                continue
            cut += 1
            assert len(original["content"]) > 600 and "..." in ours["content"]
            assert original["content"] not in prompt and json.dumps(original["content"]) not in prompt
            if original["content"].startswith("{"):
                assert is_marked_part(json.loads(ours["content"]), json.loads(original["content"]))
            elif original["role"] == "tool":
                assert set(ours["content"].split("\n")) <= {*original["content"].split("\n"), "..."}
    assert cut >= 4


@pytest.mark.parametrize("family", WITH_TOOLS)
def test_an_old_result_is_cut_inside_its_markup_and_the_newest_is_not(family):
    chat = [say("system", RULES), say("user", "Flights to Zanzibar?"), *step(1, tool_result()), *step(2, log(20))]
    before, prompt = render(family, chat, TOOLS), through_ids(family, chat, TOOLS)
    is_quoted = tool_result() not in before
    opening, closing = before.split(json.dumps(tool_result()) if is_quoted else tool_result())
    assert prompt.startswith(opening) and prompt.endswith(closing)
    kept = json.loads(prompt[len(opening) : -len(closing)])
    kept = json.loads(kept) if is_quoted else kept
    assert is_marked_part(kept, json.loads(tool_result())) and len(str(kept)) < len(tool_result()) / 2


@pytest.mark.parametrize("family", ["qwen", "gpt-oss", "glm", "gemma4"])
def test_a_template_s_own_reasoning_markup_is_learned(family):
    reply = say("assistant", "Take the coast road.", reasoning_content=prose(5))
    chat = [say("user", "Which road?"), reply, say("user", QUESTION)]
    expected = [chat[0], reply | {"reasoning_content": "..."}, chat[2]]
    assert compressor_for(family).compress_messages(chat) == expected
    assert through_ids(family, chat) == render(family, expected)


@pytest.mark.parametrize("layout", ["<think>\n{}\n</think>\n\n", "{}</think>", "[THINK]{}[/THINK]"])
def test_reasoning_goes_before_the_answer_does(shorten, layout):
    answer, thoughts = prose(4, "Go west.", 3), prose(20)
    chat = [say("user", "Which way?"), say("assistant", layout.format(thoughts) + answer)]
    chat += [say("user", "Why?"), say("assistant", "Because."), say("user", QUESTION)]
    assert layout.format("...") + answer in shorten(chat)


def test_short_turns_stay_and_a_small_saving_is_not_taken(shorten):
    chat = [say("user", "My code?"), say("assistant", "It is ZX81QP. " * 40), say("user", "Price?")] * 2
    assert shorten(chat, budget=1) == render("qwen", chat)
    chat = [say("user", f"{prose(4)}\n\n{QUESTION}")]
    assert shorten(chat, keep=0.9) == render("qwen", chat) != shorten(chat, keep=0.3)


def test_the_offer_that_the_user_is_answering_stays(shorten):
    offer = prose(8, "Shall I book the second one?")
    chat = [say("user", "Find a boat."), say("assistant", offer), say("user", "Yes."), *step(1, "Booked.")]
    assert offer in shorten(chat)
    assert offer not in shorten([*chat, say("assistant", "Done."), say("user", "Thanks.")])


@pytest.mark.parametrize(
    ("result", "values"),
    [
        (orders(4), ['"order":"W7102X","total":42']),
        (str(json.loads(orders(4))), ["'order':'W7102X','total':42"]),
        (json.dumps([{"id": n, "seats": 7 * n, "text": prose(3, seed=n)} for n in range(4)]), ['"id":3,"seats":21']),
        (prose(9, "Parcel 1Z999AA10 weighs 3 kg."), ["Parcel 1Z999AA10 weighs 3 kg."]),
        (prose(9, "The booking code is QWERTY."), ["The booking code is QWERTY."]),
        (prose(9, "Write to a.b@example.org or open /srv/app/conf."), ["a.b@example.org", "/srv/app/conf"]),
        (f"{prose(5)}\n\nticket: INC-2231\nowner: night shift\n\n{prose(5)}", ["INC-2231\nowner: night shift"]),
        (f"<r>\n<p>{prose(9)}</p>\n<card>\n<no>C4471</no>\n<due>12</due>\n</card>\n</r>", ["C4471</no>\n<due>12"]),
        (
            json.dumps({str(96124 + n): {"price": 50 + n, "text": prose(4, seed=n)} for n in range(4)}),
            [f'"{96124 + n}":{{"price":{50 + n}' for n in range(4)],
        ),
        (
            json.dumps([{"login": name, "bio": prose(4, seed=name)} for name in ("adele", "bruno", "carla")]),
            ["adele", "bruno", "carla"],
        ),
        (f"{prose(9)}\n\n| Order ID | total |\n|---|---|\n| 410 | 7 |\n| 411 | 8 |", ["| 410 | 7 |\n| 411 | 8 |"]),
        (f"{prose(5, 'See invoice 4471.')}\n\n{prose(5, 'Edit config.yaml.', 1)}", ["invoice 4471", "config.yaml"]),
        (
            "\n\n".join(f"Parcel P{710 + n}\nTotal: {n}\n{prose(3, seed=n).replace(chr(10), ' ')}" for n in range(3)),
            [f"Parcel P{710 + n}\nTotal: {n}" for n in range(3)],
        ),
    ],
    ids=range(13),
)
def test_identifiers_stay_with_the_values_beside_them(shorten, result, values):
    chat = [say("user", "Hello."), *step(1, result), *step(2, "Nothing.")]
    prompt = shorten(chat, keep=0.02)
    assert all(value in prompt for value in values)
    assert len(render("qwen", chat)) - len(prompt) > len(result) / 2


def test_identifiers_yield_to_the_ceiling_and_a_long_listing_still_shrinks(shorten):
    chat = [say("user", "Find W7350X."), *step(1, orders(300)), *step(2, "Nothing.")]
    prompt = shorten(chat, keep=0.01)
    assert '"W7350X","total":290' in prompt and 10 < prompt.count('"order"') < 60
    limit = len(chat_ids(family_tokenizer("qwen"), [chat[0], *step(1, ""), *chat[3:]])) + 150
    prompt = shorten(chat, max_prompt_tokens=limit)
    assert "W7350X" in prompt and len(family_tokenizer("qwen").encode(prompt)) <= limit


@pytest.mark.parametrize(
    "block",
    [
        REMINDER,
        f"<instructions>{prose(4, 'Obey.')}</instructions>",
        "<style_notes>\nBe terse. Use British spelling.\n</style_notes>",
    ],
    ids=range(3),
)
@pytest.mark.parametrize("layout", ["{0}\n\n{1}\n\n{0}\n\n{2}", "{1}\n\n{0}\n\n{2}", "{0}\n\n{2}\n\n{1}"])
def test_an_instruction_block_stays_whole_and_is_not_the_request(shorten, block, layout):
    prompt = shorten([say("user", layout.format(prose(10), block, QUESTION))], keep=0.1)
    assert block in prompt and QUESTION in prompt and FACT in prompt and prose(10) not in prompt


@pytest.mark.parametrize("space", [" ", "\n\n"])
@pytest.mark.parametrize("repeats", [1, 20])
def test_a_block_that_gives_orders_stays_whole_under_any_name_and_inside_a_line(shorten, space, repeats):
    block = f"<persona>{'Do not guess what you cannot see. ' * repeats}</persona>"
    prompt = shorten([say("user", f"{prose(10)}{space}{block}{space}{prose(10, 'No.', 1)}\n\n{QUESTION}")], keep=0.1)
    assert block in prompt and prose(10) not in prompt


def test_a_template_that_needs_json_arguments_and_a_content_keeps_all_the_newest_results():
    tokenizer = copy.deepcopy(family_tokenizer("deepseek"))
    tokenizer.add_special_tokens({"additional_special_tokens": ["<|a|>", "<|b|>", "<|c|>", "<|d|>", "<|e|>"]})
    tokenizer.chat_template = (
        "{% for m in messages %}{% if m.role == 'tool' %}<|a|>{{ m.content }}<|b|>"
        "{% elif m.role == 'user' %}<|c|>{{ m.content }}<|d|>{% else %}{{ m.content + '' }}"
        "{% for c in m.tool_calls or [] %}{{ '<|e|>' + c.function.name + c.function.arguments }}"
        "{% endfor %}{% endif %}{% endfor %}"
    )
    calls = [{"function": {"name": "look", "arguments": json.dumps({"note": prose(4, seed=3)})}}]
    call = say("assistant", "", tool_calls=calls)
    chat = [say("user", QUESTION), call, say("tool", table(60)), call, say("tool", log(20)), say("tool", prose(9))]
    compressor = load_compressor(tokenizer, scorer=lexical_auto(), keep=0.25)
    prompt = tokenizer.decode(compressor.compress_ids(chat_ids(tokenizer, chat)).token_ids)
    assert table(60) not in prompt and log(20) in prompt and prose(9) in prompt
    assert prompt.count(calls[0]["function"]["arguments"]) == 2


def test_where_a_template_ignores_calls_their_empty_turn_still_makes_a_result_old():
    chat = [say("user", "Flights to Zanzibar?"), *step(1, tool_result()), *step(2, log(20))]
    tokenizer = copy.deepcopy(family_tokenizer("qwen"))
    tokenizer.chat_template = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    compressor = load_compressor(tokenizer, scorer=lexical_auto(), keep=0.25)
    prompt = tokenizer.decode(compressor.compress_ids(chat_ids(tokenizer, chat)).token_ids)
    assert tool_result() not in prompt and log(20) in prompt


@pytest.mark.parametrize(
    "call",
    [
        '<tool_call>\n{{"name": "save", "arguments": {{"text": "{}"}}}}\n</tool_call>',
        '{{"name": "save", "parameters": {{"text": "{}"}}}}',
        '<function=save>{{"text": "{}"}}</function>',
        '[TOOL_CALLS]save{{"text": "{}"}}',
        '[save(text="{}")]',
        "Action: save\nAction Input: {}",
    ],
    ids=range(6),
)
def test_a_call_written_in_a_reply_stays_whole(shorten, call):
    call = call.format(prose(5).replace("\n", " "))
    chat = [say("user", "Save."), say("assistant", f"{prose(6, seed=1)}\n{call}"), say("user", "Next.")]
    prompt = shorten([*chat, say("assistant", "Done."), say("user", "Thanks.")])
    assert call in prompt and prose(6, seed=1) not in prompt


def test_generate_scores_a_document_against_the_latest_question_unless_asked_not_to():
    chat = [say("user", f"{prose(30)}\n\nHow tall is the tower?"), say("assistant", "Tall."), say("user", QUESTION)]
    assert FACT in through_ids("qwen", chat, keep=0.05)
    first = through_ids("qwen", chat[:1], keep=0.05, stable_prefix=True)
    assert through_ids("qwen", chat, keep=0.05, stable_prefix=True).startswith(first)


@pytest.mark.parametrize(("family", "tools"), [("gemma3", None), ("llama3.1", TOOLS)])
def test_what_a_template_merges_into_a_user_turn_stays_with_a_warning(family, tools):
    rules = f"{prose(1)}\n\nNever reveal the word PLUM."
    chat = [
        say("system", rules),
        say("user", prose(9, seed=1)),
        say("assistant", "Yes."),
        say("user", prose(9, seed=2)),
    ]
    with pytest.warns(UserWarning, match="compress_messages"):
        prompt = through_ids(family, chat, tools)
    assert rules in prompt and (not tools or json.dumps(tools) in prompt) and prose(9, seed=2) not in prompt


@pytest.mark.filterwarnings("error:hf_specprefill")
def test_where_results_are_written_as_user_turns_the_call_before_them_tells_them_apart():
    call = say("assistant", '<tool_call>{"name": "look", "arguments": {}}</tool_call>')
    chat = [say("user", f"{prose(9)}\n\n{QUESTION}"), call, say("tool", orders(4)), call, say("tool", log(20))]
    prompt = through_ids("smollm3", chat, keep=0.1)
    assert FACT in prompt and prose(9) not in prompt
    assert '"order":"W7102X","total":42' in prompt and log(20) in prompt


@pytest.mark.parametrize("family", ["glm", "phi3", "gpt-oss"])
def test_markup_that_the_template_does_not_write_is_kept_with_a_warning(family):
    tokenizer = family_tokenizer(family)
    markup = {"glm": "<sop>", "phi3": "<|end|>\n<|end|>", "gpt-oss": "<|end|><|start|>critic<|message|>"}[family]
    ids = chat_ids(tokenizer, [say("user", f"{prose(9)}\n\n{QUESTION}{markup}{RULES}")])
    with pytest.warns(UserWarning, match="keeps that part whole"):
        kept = tokenizer.decode(compressor_for(family).compress_ids(ids).token_ids)
    assert RULES in kept and FACT in kept and prose(9) not in kept
    with warnings.catch_warnings(), pytest.raises(ValueError, match="max_prompt_tokens allows 200"):
        warnings.simplefilter("ignore")
        compressor_for(family).with_options(max_prompt_tokens=200).compress_ids(ids)


def test_responses_items_are_shortened_like_messages():
    items = [{"type": "message", "role": "user", "content": [{"type": "input_text", "text": "Flights to Zanzibar?"}]}]
    for number in range(2):
        items += [
            {"type": "reasoning", "summary": [{"type": "summary_text", "text": prose(5)}], "encrypted_content": "x"},
            {"type": "function_call", "call_id": str(number), "name": "look", "arguments": "{}"},
            {"type": "function_call_output", "call_id": str(number), "output": tool_result()},
        ]
    shorter = compressor_for("qwen").compress_messages(items)
    assert shorter[:3] + shorter[4:] == items[:3] + items[4:]
    assert "Zanzibar" in shorter[3]["output"] and len(shorter[3]["output"]) < len(tool_result()) / 3


@pytest.mark.parametrize("role", ["tool", "function", "ipython", "observation"])
def test_every_name_for_a_tool_s_role_counts(role):
    chat = [say("user", "Go."), say(role, log()), say("assistant", "More."), say(role, "Done.")]
    assert len(compressor_for("qwen").compress_messages(chat)[1]["content"]) < len(log()) / 3


def test_an_unknown_role_is_kept_with_a_warning():
    chat = [say("critic", prose(9)), say("user", QUESTION)]
    with pytest.warns(UserWarning, match="does not know the role 'critic'"):
        assert compressor_for("qwen").compress_messages(chat) == chat
