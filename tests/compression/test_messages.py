import copy
import json

import pytest
from compression_samples import FACT, QUESTION, chat_ids, prose, tool_result


def agent_chat(steps):
    messages = [{"role": "system", "content": prose(6, "Be kind.")}, {"role": "user", "content": "Book Zanzibar."}]
    for step in range(steps):
        call = {"id": f"c{step}", "function": {"name": "flights", "arguments": json.dumps({"page": step})}}
        messages += [
            {"role": "assistant", "content": "", "tool_calls": [call]},
            {"role": "tool", "tool_call_id": f"c{step}", "content": tool_result(30 + step)},
        ]
    return messages


def test_old_results_shrink_and_all_else_is_intact(lexical, count):
    messages = agent_chat(3)
    before = copy.deepcopy(messages)
    shorter = lexical.compress_messages(messages)
    assert messages == before
    for index, (ours, original) in enumerate(zip(shorter, messages, strict=True)):
        if index in (3, 5):
            assert "Zanzibar" in str(json.loads(ours["content"]))
            assert count(ours["content"]) <= count(original["content"]) / 4
            original = {**original, "content": ours["content"]}
        assert ours == original


def test_the_prefix_stays_as_the_chat_grows_even_in_another_process(lexical):
    earlier = lexical.compress_messages(agent_chat(3))
    lexical.reset()
    later = lexical.compress_messages([*agent_chat(5), {"role": "user", "content": "And the harbor?"}])
    assert later[: len(earlier) - 1] == earlier[:-1]


def test_its_own_output_is_not_cut_again(lexical):
    compressor = lexical.with_options(keep=0.5)
    once = compressor.compress_messages(agent_chat(3))
    assert compressor.compress_messages(once) == once != agent_chat(3)


def test_a_given_question_shapes_only_what_shrinks_now(lexical):
    compressor = lexical.with_options(keep=0.2)
    first = compressor.compress_messages(agent_chat(2), question="F7")
    assert (
        '"F7"' in first[3]["content"]
        and '"F9"' in compressor.compress_messages(agent_chat(2), question="F9")[3]["content"]
    )
    compressor.compress_messages(agent_chat(2), question="F7")
    assert compressor.compress_messages(agent_chat(3), question="F25")[3] == first[3]


def test_a_document_is_scored_against_the_question_that_follows_it(lexical):
    parts = [{"type": "image", "url": "a.png"}, {"type": "text", "text": prose(30)}]
    chat = [
        {"role": "user", "content": parts},
        {"role": "assistant", "content": None},
        {"role": "user", "content": QUESTION},
    ]
    image, text = lexical.with_options(keep=0.1).compress_messages(chat)[0]["content"]
    assert image == parts[0] and FACT in text["text"] and len(text["text"]) < len(prose(30)) / 5


def test_the_newest_result_is_cut_only_if_it_cannot_fit(lexical, chat_tokenizer):
    roomy = lexical.compress_messages(agent_chat(3))
    limit = len(chat_ids(chat_tokenizer, roomy)) - 300
    tight = lexical.with_options(max_prompt_tokens=limit).compress_messages(agent_chat(3))
    assert tight[:-1] == roomy[:-1] and json.loads(tight[-1]["content"]) != json.loads(roomy[-1]["content"])


@pytest.mark.parametrize("limit", [450, 700, 1200, 3000])
def test_max_prompt_tokens_holds(lexical, chat_tokenizer, limit):
    chat = [*agent_chat(3), {"role": "user", "content": f"{prose()}\n\n{QUESTION}"}]
    chat[0]["content"] = "Be kind."
    shorter = lexical.with_options(max_prompt_tokens=limit).compress_messages(chat)
    assert len(chat_ids(chat_tokenizer, shorter)) <= limit and shorter[-1]["content"].endswith(QUESTION)


def test_a_budget_bounds_all_old_messages_together(lexical, count):
    shorter = lexical.with_options(budget=300).compress_messages(agent_chat(5))
    assert 150 < sum(count(message["content"]) for message in shorter[2:-1]) <= 300


def test_tool_results_inside_user_turns_count_as_results(lexical):
    chat = [{"role": "user", "content": "Book Zanzibar."}]
    for step in range(2):
        chat.append({"role": "assistant", "content": [{"type": "tool_use", "id": step, "input": {"page": step}}]})
        chat.append(
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": step, "content": tool_result()}]}
        )
    shorter = lexical.compress_messages(chat)
    assert shorter[3:] == chat[3:] and len(shorter[2]["content"][0]["content"]) < len(tool_result()) / 2


@pytest.mark.parametrize(
    ("messages", "message"),
    [
        ("hello", "list of dicts"),
        ([{"content": "hello"}], "message 0"),
        ([{"role": "user", "content": 5}], "content of message 0"),
        (agent_chat(1), "max_prompt_tokens allows 50"),
    ],
    ids=range(4),
)
def test_bad_chats_get_one_line(lexical, messages, message):
    with pytest.raises(ValueError, match=message):
        lexical.with_options(max_prompt_tokens=50).compress_messages(messages)
