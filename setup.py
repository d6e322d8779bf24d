"""Builds the native code, with the CPU kernels once for each instruction set. Without a compiler it is left out."""

import copy
import os
import platform
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CCompilerError

KERNELS = Path("hf_specprefill/kernels/cpu/module.cpp")
DRAFTING = Path("hf_specprefill/drafters/native.cpp")
FLAGS = ["-std=c++17", "-O3", "-g0", "-ffp-contract=off", "-fno-math-errno", "-Wall", "-Wextra"]
if os.environ.get("HF_SPECPREFILL_SANITIZE"):  # for .ci/sanitize
    SANITIZERS = ["-fsanitize=address,undefined", "-fno-sanitize-recover=all", "-fno-wrapv"]
    FLAGS += [*SANITIZERS, "-O1", "-g1", "-Werror"]
else:
    SANITIZERS = []
AVX2 = ["-mavx2", "-mfma", "-mf16c"]
VARIANTS = {"portable": []}
if platform.machine().lower() in ("x86_64", "amd64"):
    VARIANTS["avx2"] = ["-DSP_AVX2", *AVX2]
    VARIANTS["avx512"] = ["-DSP_AVX512", *AVX2, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl"]


class BuildWithOpenMP(build_ext):
    def finalize_options(self) -> None:
        self.parallel = self.parallel or True  # on every core
        super().finalize_options()

    def build_extension(self, extension: Extension) -> None:
        # The variants are built at the same time and from one source, so each needs its own folder for object files.
        builder = copy.copy(self)
        builder.build_temp = os.path.join(self.build_temp, extension.name)
        try:
            build_ext.build_extension(builder, extension)
        except CCompilerError:  # Apple's compiler has no OpenMP
            extension.extra_compile_args = [flag for flag in extension.extra_compile_args if flag != "-fopenmp"]
            extension.extra_link_args = SANITIZERS
            build_ext.build_extension(builder, extension)


def optional(name: str, source: Path, flags: list[str], link: list[str]) -> Extension:
    return Extension(
        ".".join([*source.parent.parts, name]),
        [source.as_posix()],
        depends=sorted(path.as_posix() for path in source.parent.glob("*.h")),
        define_macros=[("SP_MODULE", name), ("Py_LIMITED_API", "0x030A0000")],
        extra_compile_args=FLAGS + flags + link,
        extra_link_args=link + SANITIZERS,
        py_limited_api=True,
        optional=not SANITIZERS,
    )


setup(
    ext_modules=[
        *(optional(f"_{name}", KERNELS, flags, ["-fopenmp"]) for name, flags in VARIANTS.items()),
        optional("_native", DRAFTING, [], []),
    ],
    cmdclass={"build_ext": BuildWithOpenMP},
    options={"bdist_wheel": {"py_limited_api": "cp310"}},
)
