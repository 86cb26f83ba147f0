"""Compiling programs against the C API, as its users do."""

import os
import shlex
import subprocess


def compile_c(source, sdk, program, *options, compiler="cc"):
    """`sdk` is the folder that `gpucore c-api` wrote."""
    flags = [f"-I{sdk}/include", f"-L{sdk}/lib", "-lgpucore", "-Xlinker", f"-rpath={sdk}/lib", "-pthread"]
    subprocess.run([compiler, "-Wall", "-Werror", *options, source, *flags, "-ldl", "-lm", "-o", program], check=True)
    return program


def pkg_config(sdk):
    environment = os.environ | {"PKG_CONFIG_PATH": f"{sdk}/lib/pkgconfig"}
    return shlex.split(
        subprocess.check_output(["pkg-config", "--cflags", "--libs", "gpucore"], env=environment).decode()
    )
