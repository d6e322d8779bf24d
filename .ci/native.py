"""Checks an installed package. Its native code is optional, so a module that did not compile must be looked for."""

import sys
from pathlib import Path

from hf_specprefill.drafters.native import compiled
from hf_specprefill.kernels import dispatch
from hf_specprefill.kernels.cpu.self_check import agrees_with_reference

assert Path(compiled.__file__).is_relative_to(sys.prefix), "this is not the installed package"
for variant in dispatch.supported_variants():
    backend = dispatch.native_backend(variant)
    assert backend.module.threaded(), f"the {variant} kernels have not found torch's OpenMP runtime"
    assert agrees_with_reference(backend), f"the {variant} kernels disagree with torch"
