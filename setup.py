"""Builds the native code, with the CPU kernels once for each instruction set. Without a compiler it is left out.

HF_SPECPREFILL_BUILD may list the modules to build, such as "native avx2", or say "nothing". The default is all.
"""

import copy
import os
import platform
import shutil
import sys
import sysconfig
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

KERNELS = Path("hf_specprefill/kernels/cpu/module.cpp")
DRAFTING = Path("hf_specprefill/drafters/native.cpp")
# Python's own flags include -fwrapv, which keeps the compiler from simplifying addresses in the inner loops.
COMPILE = ["-std=c++17", "-O3", "-g0", "-ffp-contract=off", "-fno-math-errno", "-fno-wrapv", "-Wall", "-Wextra"]
LINK = []
IS_SANITIZED = bool(os.environ.get("HF_SPECPREFILL_SANITIZE"))  # for .ci/sanitize
if IS_SANITIZED:
    LINK += ["-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
    COMPILE += [*LINK, "-Og", "-g1", "-Werror"]
if sys.platform == "win32":
    # GCC does not align the stack for wide vectors on Windows. And Python does not look for MinGW's DLLs on the PATH.
    COMPILE += ["-Wa,-muse-unaligned-vector-move"]
    LINK += ["-static"]

AVX2 = ["-mavx2", "-mfma", "-mf16c"]
AVX512 = [*AVX2, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl"]
MODULES = {
    "portable": (KERNELS, []),
    "avx2": (KERNELS, ["-DSP_AVX2", *AVX2]),
    "avx512": (KERNELS, ["-DSP_AVX512", *AVX512]),
    "native": (DRAFTING, []),
}
IS_X86 = platform.machine().lower() in ("x86_64", "amd64")
# One binary serves every Python from 3.10 on. But the free-threaded ones have no stable ABI, and with MinGW setuptools
# links to the DLL of one release.
IS_ABI3 = not sysconfig.get_config_var("Py_GIL_DISABLED") and sys.platform != "win32"


class BuildInParallel(build_ext):
    def finalize_options(self) -> None:
        self.parallel = self.parallel or True  # on every core
        if sys.platform == "win32":
            self.compiler = self.compiler or "mingw32"  # Microsoft's compiler lacks GCC's vector types
        super().finalize_options()

    def build_extension(self, extension: Extension) -> None:
        # The variants are built at the same time and from one source, so each needs its own folder for object files.
        builder = copy.copy(self)
        builder.build_temp = os.path.join(self.build_temp, extension.name)
        build_ext.build_extension(builder, extension)


def wanted_modules() -> list[str]:
    names = os.environ.get("HF_SPECPREFILL_BUILD", "").split() or list(MODULES)
    if unknown := set(names) - {*MODULES, "nothing"}:
        sys.exit(f"HF_SPECPREFILL_BUILD may list {', '.join(MODULES)}, or be nothing, not {', '.join(unknown)}")
    if sys.platform == "win32" and not shutil.which("g++"):
        return []
    return [name for name in MODULES if name in names and (IS_X86 or not name.startswith("avx"))]


def extension(name: str) -> Extension:
    source, flags = MODULES[name]
    macros: list[tuple[str, str | None]] = [("SP_MODULE", f"_{name}")]
    if IS_ABI3:
        macros.append(("Py_LIMITED_API", "0x030A0000"))
    return Extension(
        ".".join([*source.parent.parts, f"_{name}"]),
        [source.as_posix()],
        depends=sorted(path.as_posix() for path in source.parent.glob("*.h")),
        define_macros=macros,
        extra_compile_args=COMPILE + flags,
        extra_link_args=LINK,
        py_limited_api=IS_ABI3,
        optional=not IS_SANITIZED,
    )


setup(
    ext_modules=[extension(name) for name in wanted_modules()],
    cmdclass={"build_ext": BuildInParallel},
    options={"bdist_wheel": {"py_limited_api": "cp310"}} if IS_ABI3 else {},
)
