"""Chat templates in the layouts of the families that we accelerate, on a tiny tokenizer that has their markers."""

import functools
import random
import re

from compression_samples import prose
from tiny import tiny_tokenizer

ARGUMENTS = "{{ c.function.arguments | tojson }}"
CALLS = "{% for c in m.tool_calls or [] %}"
HERMES_CALLS = (
    CALLS + '\n<tool_call>\n{"name": "{{ c.function.name }}", "arguments": ' + ARGUMENTS + "}\n</tool_call>{% endfor %}"
)
SYSTEM = "{% set system = messages[0].content if messages[0].role == 'system' else '' %}"
REFUSAL = "{{ raise_exception('no such role') }}"


def template(opening, prompt, **turns):
    """`turns` gives the markup of each role. Jinja drops a line break after a tag, so breaks are written as values."""
    branches = "".join(f"{{% elif m.role == '{role}' %}}{markup}" for role, markup in turns.items())
    source = (
        f"{SYSTEM}{opening}{{% for m in messages %}}{{% if false %}}{branches}{{% else %}}{REFUSAL}{{% endif %}}"
        f"{{% endfor %}}{{% if add_generation_prompt %}}{prompt}{{% endif %}}"
    )
    return source.replace("$", "{{ m.content or '' }}").replace("\n", "{{ '\\n' }}").replace("%} ", "%}{{ ' ' }}")


def after_result(yes, no):
    return f"{{% if not loop.first and loop.previtem.role == 'tool' %}}{yes}{{% else %}}{no}{{% endif %}}"


def before_result(yes, no):
    return f"{{% if not loop.last and loop.nextitem.role == 'tool' %}}{yes}{{% else %}}{no}{{% endif %}}"


def schemas(opening, closing):
    return f"{{% if tools %}}{opening}{{{{ tools | tojson }}}}{closing}{{% endif %}}"


def reasoning(opening, closing):
    return f"{{% if m.reasoning_content %}}{opening}{{{{ m.reasoning_content }}}}{closing}{{% endif %}}"


def header(role):
    return f"<|start_header_id|>{role}<|end_header_id|>\n\n"


# Each family's template, and a pattern for those of its markers that are tokens of their own.
FAMILIES = {
    "qwen": (
        template(
            "<|im_start|>system\n{{ system }}"
            + schemas("\n\n<tools>\n", "\n</tools>\nResults come in\n<tool_response>\ntags.")
            + "<|im_end|>\n",
            "<|im_start|>assistant\n",
            system="",
            user="<|im_start|>user\n$<|im_end|>\n",
            assistant="<|im_start|>assistant\n"
            + reasoning("<think>\n", "\n</think>\n\n")
            + f"${HERMES_CALLS}<|im_end|>\n",
            tool=after_result("", "<|im_start|>user")
            + "\n<tool_response>\n$\n</tool_response>"
            + before_result("", "<|im_end|>\n"),
        ),
        r"<\|im_\w+\|>|</?tool_call>|</?think>",
    ),
    "llama3": (
        template(
            "<|begin_of_text|>" + header("system") + "Today: 26 Jul\n\n{{ system }}" + schemas("\n", "") + "<|eot_id|>",
            header("assistant"),
            system="",
            user=header("user") + "$<|eot_id|>",
            assistant=header("assistant")
            + f'${CALLS}{{"name": "{{{{ c.function.name }}}}", "parameters": {ARGUMENTS}}}{{% endfor %}}<|eot_id|>',
            tool=header("ipython") + "{{ m.content | tojson }}<|eot_id|>",
        ),
        r"<\|\w+\|>",
    ),
    "mistral": (
        template(
            "<s>",
            "",
            system="[SYSTEM_PROMPT]$[/SYSTEM_PROMPT]" + schemas("[AVAILABLE_TOOLS]", "[/AVAILABLE_TOOLS]"),
            user="[INST]$[/INST]",
            assistant=f"${CALLS}[TOOL_CALLS]{{{{ c.function.name }}}}[CALL_ID]{{{{ c.id }}}}[ARGS]{ARGUMENTS}"
            "{% endfor %}</s>",
            tool='[TOOL_RESULTS] {"content": $, "call_id": "{{ m.tool_call_id }}"}[/TOOL_RESULTS]',
        ),
        r"\[/?[A-Z_]{4,}\]|</?s>",
    ),
    "mistral-v11": (
        template(
            "<s>",
            "",
            system="[SYSTEM_PROMPT]$[/SYSTEM_PROMPT]" + schemas("[AVAILABLE_TOOLS]", "[/AVAILABLE_TOOLS]"),
            user="[INST]$[/INST]",
            assistant=f"${CALLS}[TOOL_CALLS]{{{{ c.function.name }}}}[ARGS]{ARGUMENTS}{{% endfor %}}</s>",
            tool="[TOOL_RESULTS]{{ m.tool_call_id }}[TOOL_CONTENT]$[/TOOL_RESULTS]",
        ),
        r"\[/?[A-Z_]{4,}\]|</?s>",
    ),
    "gpt-oss": (
        template(
            "<|start|>system<|message|>Reasoning: medium<|end|>",
            "<|start|>assistant",
            system="<|start|>developer<|message|># Instructions\n\n$" + schemas("\n\n# Tools\n\n", "") + "<|end|>",
            user="<|start|>user<|message|>$<|end|>",
            assistant=reasoning("<|start|>assistant<|channel|>analysis<|message|>", "<|end|>")
            + CALLS
            + "<|start|>assistant to=functions.{{ c.function.name }}<|channel|>commentary json<|message|>"
            + ARGUMENTS
            + "<|call|>{% else %}<|start|>assistant<|channel|>final<|message|>$<|end|>{% endfor %}",
            tool="<|start|>functions.{{ m.name }} to=assistant<|channel|>commentary<|message|>"
            "{{ m.content | tojson }}<|end|>",
        ),
        r"<\|\w+\|>",
    ),
    "glm": (
        template(
            "[gMASK]<sop>" + schemas("<|system|>\n<tools>\n", "\n</tools>"),
            "<|assistant|>",
            system="<|system|>\n$",
            user="<|user|>\n$",
            assistant="<|assistant|>\n<think>{{ m.reasoning_content or '' }}</think>{% if m.content %}\n${% endif %}"
            + CALLS
            + "\n<tool_call>{{ c.function.name }}\n{% for key, value in c.function.arguments.items() %}"
            "<arg_key>{{ key }}</arg_key>\n<arg_value>{{ value }}</arg_value>\n{% endfor %}</tool_call>{% endfor %}",
            tool=after_result("", "<|observation|>") + "\n<tool_response>\n$\n</tool_response>",
        ),
        r"<[|/]?\w+\|?>|\[gMASK\]",
    ),
    "gemma4": (
        template(
            "<bos>",
            "{% if messages[-1].role != 'tool' %}<|turn>model\n{% endif %}",
            system="<|turn>system\n$" + schemas("<|tool>", "<tool|>") + "<turn|>\n",
            user=after_result("<turn|>\n", "") + "<|turn>user\n$<turn|>\n",
            assistant=after_result("", "<|turn>model\n")
            + reasoning("<|channel>thought\n", "\n<channel|>")
            + CALLS
            + "<|tool_call>call:{{ c.function.name }}{{ '{' }}{% for key, value in c.function.arguments.items() %}"
            '{{ key }}:<|"|>{{ value }}<|"|>{% endfor %}}<tool_call|>{% else %}$<turn|>\n{% endfor %}',
            tool='<|tool_response>response:{{ m.name }}{value:<|"|>$<|"|>}<tool_response|>',
        ),
        r'<\|\w+>|<\w+\|>|<\|"\|>|<bos>',
    ),
    "deepseek": (
        template(
            "<|begin▁of▁sentence|>{{ system }}",
            "{% if messages[-1].role != 'tool' %}<|Assistant|><think>\n{% endif %}",
            system="",
            user="<|User|>$",
            assistant=after_result("", "<|Assistant|>")
            + "$"
            + CALLS
            + "<|tool▁calls▁begin|><|tool▁call▁begin|>function<|tool▁sep|>{{ c.function.name }}\n```json\n"
            + ARGUMENTS
            + "\n```<|tool▁call▁end|><|tool▁calls▁end|>{% endfor %}<|end▁of▁sentence|>",
            tool=after_result("", "<|tool▁outputs▁begin|>")
            + "<|tool▁output▁begin|>$<|tool▁output▁end|>"
            + before_result("", "<|tool▁outputs▁end|>"),
        ),
        r"<\|[\w▁]+\|>|</?think>",
    ),
    "granite": (
        template(
            "",
            "<|start_of_role|>assistant<|end_of_role|>",
            **{
                role: f"<|start_of_role|>{role}<|end_of_role|>${HERMES_CALLS}<|end_of_text|>\n"
                for role in ("system", "user", "assistant", "tool")
            },
        ),
        r"<\|\w+\|>",
    ),
    "olmo2": (
        template(
            "<|endoftext|>",
            "<|assistant|>\n",
            system="<|system|>\n$\n",
            user="<|user|>\n$\n",
            assistant="<|assistant|>\n$<|endoftext|>\n",
        ),
        r"<\|endoftext\|>",
    ),
    "phi3": (
        template(
            "", "<|assistant|>\n", **{role: f"<|{role}|>\n$<|end|>\n" for role in ("system", "user", "assistant")}
        ),
        r"<\|\w+\|>",
    ),
    "llama2": (
        template(
            "",
            "",
            system="",
            user="<s>[INST] "
            "{% if system and loop.index0 == 1 %}<<SYS>>\n{{ system }}\n<</SYS>>\n\n{% endif %}$ [/INST]",
            assistant=" $ </s>",
        ),
        r"</?s>",
    ),
    "labels": (
        template("", "Assistant:", **{role: f"{role.title()}: $\n\n" for role in ("system", "user", "assistant")}),
        r"(?!)",
    ),
}
# These hide where the user's own words begin.
AMBIGUOUS = {
    "gemma3": (
        template(
            "<bos>",
            "<start_of_turn>model\n",
            system="",
            user="<start_of_turn>user\n{% if system and loop.index0 == 1 %}{{ system }}\n\n{% endif %}$<end_of_turn>\n",
            assistant="<start_of_turn>model\n$<end_of_turn>\n",
        ),
        r"<\w+>",
    ),
    "smollm3": (
        template(
            "<|im_start|>system\n{{ system }}<|im_end|>\n",
            "<|im_start|>assistant\n",
            system="",
            user="<|im_start|>user\n$<|im_end|>\n",
            assistant="<|im_start|>assistant\n$<|im_end|>\n",
            tool="<|im_start|>user\n$<|im_end|>\n",
        ),
        r"<\|im_\w+\|>",
    ),
    "llama3.1": (
        template(
            "",
            header("assistant"),
            system=header("system") + "$<|eot_id|>",
            user=header("user")
            + "{% if loop.index0 < 2 %}"
            + schemas("Answer with a call to one of these functions, as JSON.\n\n", "\n\n")
            + "{% endif %}$<|eot_id|>",
            assistant=header("assistant") + "$<|eot_id|>",
        ),
        r"<\|\w+\|>",
    ),
}


def generated_template(seed):
    """A layout that no family has, whose markers have names that say nothing of what they mark."""
    rng = random.Random(seed)
    shape = rng.choice(["<|{}|>", "[{}]", "<{}>"])
    markers = [shape.format("".join(rng.choices("BCDFGKLMPZ", k=5))) for _ in range(12)]
    fresh, space = iter(markers), rng.choice(["", "\n"])
    shared, end = rng.choice(["", next(fresh)]), rng.choice(["", next(fresh) + space])
    system, user, assistant, tool = (
        f"{shared}{label}\n" if shared else next(fresh) + space for label in ("rules", "human", "bot", "world")
    )
    arguments = rng.choice(
        [ARGUMENTS, "{% for key, value in c.function.arguments.items() %}{{ key }}={{ value }};{% endfor %}"]
    )
    calls = f"{CALLS}{next(fresh)}{{{{ c.function.name }}}}:{arguments}{rng.choice(['', next(fresh)])}{{% endfor %}}"
    source = template(
        "",
        assistant,
        system=system + "$" + schemas("\n", "") + end,
        user=f"{user}${end}",
        assistant=f"{assistant}{reasoning(next(fresh), next(fresh))}${calls}{end}",
        tool=tool + rng.choice(["$", "{{ m.content | tojson }}", f"{{{{ m.name }}}}{next(fresh)}$"]) + end,
    )
    return source, "|".join(map(re.escape, markers))


GENERATED = {f"generated {seed}": generated_template(seed) for seed in range(16)}
WITH_TOOLS = [name for name, (source, _) in (FAMILIES | GENERATED).items() if "m.role == 'tool'" in source]


@functools.cache
def family_tokenizer(name):
    source, markers = (FAMILIES | GENERATED | AMBIGUOUS)[name]
    tokenizer = tiny_tokenizer(prose(), 400)
    tokenizer.add_special_tokens({"additional_special_tokens": sorted(set(re.findall(markers, source)))})
    tokenizer.chat_template = source
    return tokenizer
