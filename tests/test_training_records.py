"""The kinds of records that training reads, and the names of its checkpoints."""

import json
import math
from dataclasses import dataclass

import pytest

import hf_specprefill as sp
from hf_specprefill.training.checkpoint_names import find_checkpoint
from hf_specprefill.training.prompts import Chat, read_chats


def chat(*turns, answer=None):
    return Chat([{"role": role, "content": content} for role, content in turns], answer)


def sharegpt(*turns, **fields):
    return {"conversations": [{"from": name, "value": value} for name, value in turns], **fields}


ASKED = chat(("user", "Add."), answer="3")
WITH_INPUT = chat(("user", "Add.\n\n1 2"), answer="3")
LONGER = chat(("system", "Be brief."), ("user", "Hi."), ("assistant", "Hello."), ("user", "Add."), answer="3")
TURNS = [("human", "Hi."), ("gpt", "Hello."), ("human", "Add."), ("gpt", "3")]


@pytest.mark.parametrize(
    ("record", "expected"),
    [
        ({"instruction": "Add.", "input": "1 2", "output": "3"}, WITH_INPUT),
        ({"Instruction": "Add.", "INPUT": "1 2", "Output": 3}, WITH_INPUT),
        ({"instruction": "Add.", "context": "1 2", "response": "3"}, WITH_INPUT),
        ({"instruction": "Add.", "input": "1 2", "output": "3", "text": "### Instruction: Add. 3"}, WITH_INPUT),
        *(({"instruction": "Add.", "input": blank, "output": "3"}, ASKED) for blank in ("", " ", None, math.nan)),
        ({"instruction": "", "input": "Add.", "output": "3"}, ASKED),
        ({"instruction": "Add.", "input": 0}, chat(("user", "Add.\n\n0"))),
        ({"instruction": "Add.", "output": "3", "system": "Be brief.", "history": [["Hi.", "Hello."]]}, LONGER),
        (sharegpt(("system", "Be brief."), *TURNS), LONGER),
        (sharegpt(*TURNS, system="Be brief."), LONGER),
        (sharegpt(("Human", "Add."), ("GPT", "3")), ASKED),
        (sharegpt(*TURNS[1:]), ASKED),
        (sharegpt(("human", "Add.")), chat(("user", "Add."))),
        ({"conversations": [{"role": "user", "content": "Add."}, {"role": "assistant", "content": "3"}]}, ASKED),
        ({"messages": [{"role": "USER", "content": "Add."}, {"Role": "Assistant", "Content": "3"}]}, ASKED),
        ({"prompt": "Add.", "instruction": "Other."}, chat(("user", "Add."))),
        ({"text": "Add.", "instruction": None, "conversations": None}, chat(("user", "Add."))),
    ],
)
def test_a_record_is_read_from_a_file_and_from_python(record, expected, tmp_path):
    (tmp_path / "data.json").write_text(json.dumps([record], indent=2))
    assert read_chats(tmp_path / "data.json") == read_chats([record]) == [expected]


def test_conversations_without_a_human_turn_are_left_out_with_a_warning():
    with pytest.warns(UserWarning, match="left out: 2, the first at row 2"):
        assert read_chats([sharegpt(*TURNS[2:]), sharegpt(), sharegpt(("gpt", "3"))]) == [ASKED]
    with pytest.raises(ValueError, match="no conversation has a human turn"):
        read_chats([sharegpt(("gpt", "Hello."))])


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"instruction": " ", "output": "3"}, "the instruction and the input are both empty"),
        ({"instruction": "Add.", "input": [1, 2]}, "input must be text, not a list"),
        ({"instruction": "Add.", "history": ["Hi."]}, "history must be a list of"),
        ({"input": "1 2", "output": "3"}, "expected a prompt in a field named .*instruction"),
        ({"conversations": "Add."}, "conversations must be a list"),
        ({"conversations": [{"from": "human", "text": "Add."}]}, "a turn .* needs one named value"),
        (sharegpt(("human", "Hi."), ("Bob", "Hello.")), "a turn is from 'bob', but must be from human, gpt"),
        ({"conversations": ["Add."]}, "a message needs a role"),
    ],
)
def test_a_bad_record_is_refused_by_its_place(record, message):
    with pytest.raises(ValueError, match=f"row 2: {message}"):
        read_chats(["Hi.", record])


def test_a_new_setting_renames_a_checkpoint_only_where_it_is_used(tmp_path):
    @dataclass(frozen=True, kw_only=True)
    class LaterRecipe(sp.Recipe):
        noise: float = 0.0

    class LaterConfig(sp.OwlConfig):
        gates: int = 4

    def name(config, recipe):
        return find_checkpoint(tmp_path, "owl", config, recipe, 100)

    today = name(sp.OwlConfig(width=8), sp.Recipe(seed=1))
    assert name(LaterConfig(width=8), LaterRecipe(seed=1)) == today
    assert name(LaterConfig(width=8), LaterRecipe(seed=1, noise=0.1)) != today
    assert name(LaterConfig(width=8, gates=3), LaterRecipe(seed=1)) != today
    assert name(LaterConfig(width=8), LaterRecipe(seed=2)) != today
