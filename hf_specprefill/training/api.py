"""`train`: from a model and prompts to a saved head."""

from __future__ import annotations

import os
import platform
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch
from accelerate import Accelerator
from transformers import PreTrainedModel

from ..compat.wrappers import unwrap
from ..configs import DLiteConfig, HeadConfig, OwlConfig
from ..drafters.heads.drafters import DLiteDrafter, HeadDrafter, OwlDrafter
from ..drafters.stored import check_destination
from ..drafters.target import Target
from ..errors import Unsupported
from ..hub import StrPath, public_name
from ..models.layers import are_plain, describe_layers
from ..saving import exclusively
from .checkpoint_names import find_checkpoint
from .collect import ANSWERS, collect, open_store
from .examples import Examples
from .prompts import Data, read_chats
from .recipe import Recipe
from .stages import Materials, plan_stages
from .teacher import history_layers
from .trainer import Trainer
from .validation import beside_default, validate


def train(
    model: PreTrainedModel,
    config: HeadConfig,
    data: Data,
    output: StrPath,
    *,
    recipe: Recipe | None = None,
    tokenizer: Any = None,
    work: StrPath | None = None,
    data_name: str | None = None,
    license: str | None = None,
) -> HeadDrafter:
    """Train the head that `config` describes for `model`, save it to the folder `output`, and return its drafter.

    The model is left as it was; it may be quantised or carry a LoRA adapter. `data` is a file or an iterable of
    prompts or chats. Answers, states and checkpoints go to `work` (by default `output` + "-work"), from where an
    interrupted run resumes, and where another head for the same model and data finds them. `data_name` and `license`
    go on the model card.
    """
    if not isinstance(config, OwlConfig | DLiteConfig):
        raise ValueError(f"config must be an OwlConfig or a DLiteConfig, not {type(config).__name__}")
    if not isinstance(recipe := recipe or Recipe(), Recipe):
        raise ValueError(f"recipe must be a Recipe, not {type(recipe).__name__}")
    check_destination(output)
    chats, model = read_chats(data), unwrap(model)
    target = Target.of(model, tokenizer)
    target.require_tokenizer("training")
    if isinstance(config, OwlConfig) and recipe.spec_steps and not are_plain(describe_layers(model)):
        warnings.warn("OWL is trained without [SPEC], which needs plain attention in every layer.", stacklevel=2)
        recipe = replace(recipe, spec_steps=0)
    config = _fit_config(config, target, recipe)
    drafter_class = OwlDrafter if isinstance(config, OwlConfig) else DLiteDrafter
    work = Path(work or f"{Path(output).resolve()}-work")
    accelerator = Accelerator()

    with _frozen(model), torch.random.fork_rng(), torch.enable_grad(), ExitStack() as held:
        held.enter_context(_reserved(accelerator, output))
        with _reserved(accelerator, work / ANSWERS):  # once they are written, several runs can share the answers
            store = open_store(model, target, chats, work, _layers(config, recipe), recipe)
            if isinstance(config, DLiteConfig) and recipe.teacher_epochs and not store.shards:
                store.layers = sorted({*store.layers, *history_layers(config.num_target_layers)})
                store.keeps_prompts = True
            collect(model, target, chats, store, recipe, recipe.answer_seconds)
        materials = Materials(model, Examples(store, recipe.validation_share), recipe, accelerator.device)
        checkpoint = find_checkpoint(work, drafter_class.drafter_type, config, recipe, len(materials.examples.tokens))
        held.enter_context(_reserved(accelerator, checkpoint))
        torch.manual_seed(recipe.seed)
        head = drafter_class.head_class(config).to(accelerator.device)
        torch.manual_seed(recipe.seed)
        materials.initialise(head)
        trainer = Trainer(accelerator, plan_stages(materials, head), recipe, checkpoint)
        seconds = trainer.run(recipe.train_seconds(store.seconds))

        drafter = drafter_class(head.eval().requires_grad_(False))
        if accelerator.is_main_process:
            drafter.bind(target)
            acceptance = validate(drafter, materials, target)
            plain, *with_spec_token = (result["tokens_per_pass"] for result in acceptance.values())
            if with_spec_token:
                config.spec_gain = round(max(0.0, with_spec_token[0] - plain), 3)
            config.training = {
                "data": data_name or (Path(data).name if isinstance(data, str | os.PathLike) else "an unnamed set"),
                "license": license,
                "prompts": len(materials.examples.training_rows),
                "validation_prompts": len(materials.examples.validation_rows),
                "tokens": len(materials.examples.training),
                "answer_seconds": round(store.seconds),
                "train_seconds": round(seconds),
                "hardware": _hardware(accelerator),
                "recipe": asdict(recipe),
                "acceptance": acceptance,
                "beside_default": beside_default(drafter, materials, target),
            }
            drafter.save_pretrained(output)
    accelerator.wait_for_everyone()
    return drafter


@contextmanager
def _reserved(accelerator: Accelerator, path: StrPath) -> Iterator[None]:
    """Keep other runs from writing to a path. The main process holds the lock for all processes of this one."""
    with exclusively(path if accelerator.is_main_process else None):
        accelerator.wait_for_everyone()
        yield


def _layers(config: HeadConfig, recipe: Recipe) -> list[int]:
    """The target's layers that the head reads, and that its labels are made from."""
    last = [config.num_target_layers - 1]
    return sorted({*(getattr(config, "target_layer_ids", None) or last), *(last if recipe.soft_weight else ())})


def _fit_config(config: HeadConfig, target: Target, recipe: Recipe) -> HeadConfig:
    """A copy of `config` with its fields about the target filled in."""
    text, settings = target.config.get_text_config(), config.settings()
    count = text.num_hidden_layers
    settings.update(
        base_model_name_or_path=config.base_model_name_or_path or public_name(target.name),
        target_model_type=text.model_type,
        target_hidden_size=text.hidden_size,
        num_target_layers=count,
        vocab_size=target.vocab_size,
        tokenizer_fingerprint=target.fingerprint,
        target_sketch=target.sketch,
        training=None,
    )
    if isinstance(config, DLiteConfig):
        spread = [max(0, round(share * count) - 1) for share in (0.5, 0.68, 0.84, 1.0)]
        settings["target_layer_ids"] = config.target_layer_ids or spread
        settings["width"] = config.width if config.borrow else text.hidden_size
    elif not recipe.spec_steps:
        settings["spec_rank"] = 0
    return type(config)(**settings)


@contextmanager
def _frozen(model: PreTrainedModel) -> Iterator[None]:
    """The model without gradients or dropout, and afterwards as it was."""
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    modes = [(module, module.training) for module in model.modules()]
    model.eval()
    try:
        for parameter in trainable:
            parameter.requires_grad_(False)
        yield
    except Unsupported as reason:
        raise ValueError(f"a head cannot be trained for this model: {reason}") from None
    finally:
        for parameter in trainable:
            parameter.requires_grad_(True)
        for module, training in modes:
            module.training = training


def _hardware(accelerator: Accelerator) -> str:
    if accelerator.device.type == "cpu":
        return f"{torch.get_num_threads() * accelerator.num_processes} {platform.machine()} CPU threads"
    name = torch.cuda.get_device_name() if accelerator.device.type == "cuda" else accelerator.device.type
    return f"{accelerator.num_processes} x {name}"
