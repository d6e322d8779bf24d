"""Builds the native CPU kernels, one module per instruction set. Without a compiler the package installs without them."""

import platform
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CCompilerError

FOLDER = Path("hf_specprefill/kernels/cpu")
FLAGS = ["-std=c++17", "-O3", "-g0", "-ffp-contract=off", "-fno-math-errno", "-w"]
AVX2 = ["-mavx2", "-mfma", "-mf16c"]
VARIANTS = {"portable": []}
if platform.machine().lower() in ("x86_64", "amd64"):
    VARIANTS["avx2"] = ["-DSP_AVX2", *AVX2]
    VARIANTS["avx512"] = ["-DSP_AVX512", *AVX2, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl"]


class BuildKernels(build_ext):
    def build_extension(self, extension: Extension) -> None:
        plain = list(extension.extra_compile_args)
        extension.extra_compile_args, extension.extra_link_args = [*plain, "-fopenmp"], ["-fopenmp"]
        try:
            super().build_extension(extension)
        except CCompilerError:  # Apple's compiler has no OpenMP
            extension.extra_compile_args, extension.extra_link_args = plain, []
            super().build_extension(extension)


setup(
    ext_modules=[
        Extension(
            f"hf_specprefill.kernels.cpu._{name}",
            [(FOLDER / "module.cpp").as_posix()],
            depends=sorted(path.as_posix() for path in FOLDER.glob("*.h")),
            define_macros=[("SP_MODULE", f"_{name}"), ("Py_LIMITED_API", "0x030A0000")],
            extra_compile_args=FLAGS + flags,
            py_limited_api=True,
            optional=True,
        )
        for name, flags in VARIANTS.items()
    ],
    cmdclass={"build_ext": BuildKernels},
    options={"bdist_wheel": {"py_limited_api": "cp310"}},
)
