"""Describes drawn images with SmolVLM, and compares the tokens in fp32 and the decoding speed as loaded with stock's.

python benchmarks/image_speed.py
"""

import statistics
import time

import torch
from PIL import Image, ImageDraw
from transformers import AutoModelForImageTextToText, AutoProcessor

import hf_specprefill as sp
from hf_specprefill.evaluation.machine import hardware

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
QUESTIONS = ["Describe this image.", "Describe the shapes and their colours in detail.", "What does this picture show?"]
NEW_TOKENS = 64


class Clock:
    """A streamer that notes when each new token comes."""

    def __init__(self):
        self.times = []

    def put(self, tokens):
        self.times.append(time.perf_counter())

    def end(self):
        self.rate = (len(self.times) - 2) / (self.times[-1] - self.times[1])


def drawing(index):
    image = Image.new("RGB", (512, 512), ["white", "skyblue", "black"][index])
    draw = ImageDraw.Draw(image)
    draw.ellipse((60 + 90 * index, 60, 220 + 90 * index, 220), ["red", "yellow", "white"][index])
    draw.rectangle((250 - 100 * index, 300, 470, 480), ["blue", "green", "orange"][index])
    return image


def inputs_for(processor, index, dtype):
    chat = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": QUESTIONS[index]}]}]
    text = processor.apply_chat_template(chat, add_generation_prompt=True)
    return processor(text=text, images=[drawing(index)], do_image_splitting=False, return_tensors="pt").to(dtype)


def main():
    processor = AutoProcessor.from_pretrained(MODEL)
    print(hardware(torch.device("cpu")))
    for dtype in ("float32", "auto"):
        model, ratios = sp.enable(AutoModelForImageTextToText.from_pretrained(MODEL, dtype=dtype)), []
        for index in range(len(QUESTIONS)):
            options, clocks = (
                {**inputs_for(processor, index, model.dtype), "max_new_tokens": NEW_TOKENS},
                [Clock(), Clock()],
            )
            expected = type(model).generate(model, **options, streamer=clocks[0])
            actual = model.generate(**options, streamer=clocks[1])
            stats = sp.last_stats(model)
            assert stats.fallback is None
            ratios.append(clocks[1].rate / clocks[0].rate)
            print(
                f"{model.dtype}: {stats.new_tokens} tokens, equal to stock's: {actual.equal(expected)}; "
                f"{clocks[1].rate:.0f} against {clocks[0].rate:.0f} tokens/s"
            )
        print(f"{model.dtype}: {statistics.geometric_mean(ratios):.2f}x")


if __name__ == "__main__":
    main()
