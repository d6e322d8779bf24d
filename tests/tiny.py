"""Tiny random models, inputs and a tokenizer."""

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
VOCAB = 300
TEXT = "the quick brown fox jumps over the lazy dog while another brown dog watches the other quick fox and thinks"

_SIZES = {
    "vocab_size": VOCAB,
    "hidden_size": 48,
    "intermediate_size": 72,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 256,
    "initializer_range": 0.25,  # large, so that a wrong mask or position changes the tokens
    "bos_token_id": None,
    "eos_token_id": None,
    "pad_token_id": 0,
}
_WHERE_KNOWN = {
    "num_key_value_heads": 2,
    "head_dim": 12,
    "num_experts": 4,
    "num_local_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 24,
    "shared_intermediate_size": 24,
    "shared_expert_intermediate_size": 24,
}


def tiny_model(model_type="llama", *, dtype=torch.float32, seed=0, attention=None, **overrides):
    known = AutoConfig.for_model(model_type).to_dict()
    settings = {**_SIZES, **{name: value for name, value in _WHERE_KNOWN.items() if name in known}, **overrides}
    torch.manual_seed(seed)
    config = AutoConfig.for_model(model_type, **settings)
    model = AutoModelForCausalLM.from_config(config, dtype=dtype, attn_implementation=attention)
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.ndim == 1:  # biases and norms start as constants, which would hide their misuse
                parameter += 0.1 * torch.randn_like(parameter)
    return model.eval()


def tiny_inputs(*lengths, seed=0):
    """A left-padded batch of random prompts."""
    generator = torch.Generator().manual_seed(seed)
    mask = torch.tensor([[0] * (max(lengths) - n) + [1] * n for n in lengths])
    return {"input_ids": torch.randint(1, VOCAB, mask.shape, generator=generator) * mask, "attention_mask": mask}


def tiny_tokenizer(text=TEXT, size=VOCAB):
    """A byte-level BPE whose end token is 0."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=size, special_tokens=["<end>"], initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator([text], trainer)
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token="<end>", pad_token="<end>", padding_side="left"
    )
