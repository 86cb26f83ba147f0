"""Builds `libgpucore.so` for this Python environment, from the declarations in `gpucore.h`."""

import contextlib
import io
import os
import re
import shlex
import shutil
import site
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

import gpucore
from gpucore.core.errors import CompileFailed, FeatureNotSupported, FileFormat
from gpucore.formats.extras import require

HEADER = Path(__file__).with_name("gpucore.h")

_FUNCTION = re.compile(r"^(?P<result>int|void) gpucore_(?P<name>\w+)\((?P<parameters>.*?)\);", re.M | re.S)
_NOT_FOR_CFFI = re.compile(
    r"/\*.*?\*/|^#ifdef __cplusplus.*?^#endif|^#[^\n]*|^const char\* gpucore_[^\n]*", re.M | re.S
)

_WRAPPERS = {
    "int": """
static int python_{name}({parameters});
int gpucore_{name}({parameters}) {{
    {zero_result}
    int code = enter();
    return code ? code : leave(python_{name}({arguments}));
}}""",
    "void": """
static int python_{name}({parameters});
void gpucore_{name}({parameters}) {{
    if ({arguments} && !enter()) leave(python_{name}({arguments}));
}}""",
}
_STARTUP = """
import os, sys, threading
sys.stdin, sys.stderr = open(os.devnull), open(os.devnull, "w", errors="replace")
sys.path[:] = dict.fromkeys({path!a} + sys.path)
import _cffi_backend
"""
_PKG_CONFIG = """\
prefix={prefix}
libdir=${{prefix}}/lib
includedir=${{prefix}}/include

Name: gpucore
Description: Kernels, vector search, embeddings and LLMs on the best compute device
Version: {version}
Cflags: -I${{includedir}}
Libs: -L${{libdir}} -lgpucore -Wl,-rpath,${{libdir}}
"""


def build(folder: Path) -> list[Path]:
    """Write the header, the library and a pkg-config file under `folder`, and return their paths."""
    if sys.platform != "linux":
        raise FeatureNotSupported("the C API builds only on Linux; elsewhere, programs can use `gpucore serve`")
    folder = folder.resolve()
    header, library = folder / "include/gpucore.h", folder / "lib/libgpucore.so"
    pkg_config = folder / "lib/pkgconfig/gpucore.pc"
    python = _shared_python()
    source = _source(python)
    try:
        for path in (header, pkg_config):
            path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=library.parent) as work:  # a running program keeps the old library
            _compile(source, python, built := Path(work, library.name))
            built.replace(library)
        shutil.copyfile(HEADER, header)
        prefix = re.sub(r"""([\s\\'"#$])""", r"\\\1", str(folder))
        pkg_config.write_bytes(os.fsencode(_PKG_CONFIG.format(prefix=prefix, version=gpucore.__version__)))
    except OSError as error:
        raise FileFormat(f"cannot write the C API under {folder}: {error.strerror}") from error
    return [header, library, pkg_config]


def _shared_python() -> Path:
    """conda's Python has one although it says that it is static, and a Python that was moved misstates its folder."""
    name = f"libpython{sysconfig.get_config_var('LDVERSION')}.so.1.0"
    folders = dict.fromkeys([Path(sys.base_prefix, "lib"), Path(sysconfig.get_config_var("LIBDIR"))])
    for folder in folders:
        if (folder / name).exists():
            return folder / name
    raise FeatureNotSupported(
        f"the C API needs Python as a shared library, and {name} is not in {' or '.join(map(str, folders))}; "
        "install your system's libpython package, or use a Python from conda or built with --enable-shared"
    )


def _source(python: Path) -> str:
    declarations = _NOT_FOR_CFFI.sub("", HEADER.read_text())
    # Without the folder of the script that is running, or the working one.
    path = [str(Path(entry).absolute()) for entry in sys.path[0 if sys.flags.safe_path else 1 :]]
    settings = {
        "PYTHON_EXECUTABLE": _c_string(sys.executable),
        "PYTHON_LIBRARY": _c_string(python),
        "USER_SITE": int(bool(site.ENABLE_USER_SITE)),
        "STARTUP_CODE": _c_string(_STARTUP.format(path=path)),
    }
    lines = [f"#define {name} {value}" for name, value in settings.items()]
    lines += ['#include "calls.c"', *map(_wrapper, _FUNCTION.finditer(declarations))]

    ffi = require("cffi", "c-api").FFI()
    ffi.cdef(_FUNCTION.sub(r'extern "Python" int python_\g<name>(\g<parameters>);', declarations))
    ffi.cdef('extern "Python" { void cancel_generations(void); void finish_work(void); }')
    ffi.cdef("void set_last_error(const char* text);")
    ffi.embedding_api("")
    ffi.embedding_init_code("pass")  # cffi would print its errors, so interpreter.c runs our code
    ffi.set_source("_gpucore", "\n".join(lines))
    with contextlib.redirect_stdout(io.StringIO()):  # cffi says that it is writing
        ffi.emit_c_code(source := io.StringIO())
    return source.getvalue()


def _wrapper(function: re.Match[str]) -> str:
    names = re.findall(r"(\w+)\s*(?:,|$)", function["parameters"])
    last = names[-1]
    zero_result = f"if ({last}) memset({last}, 0, sizeof *{last});" if last in ("out", "text") else ""
    template = _WRAPPERS[function["result"]]
    return template.format(**function.groupdict(), arguments=", ".join(names), zero_result=zero_result)


def _c_string(text: str | Path) -> str:
    return '"' + "".join(f"\\{byte:03o}" for byte in os.fsencode(text)) + '"'


def _compile(source: str, python: Path, library: Path) -> None:
    compiler = shlex.split(os.environ.get("CC") or "cc")
    headers = Path(sysconfig.get_path("include"))
    if not shutil.which(compiler[0]):
        raise FeatureNotSupported(
            f"the C API needs a C compiler, and there is no {compiler[0]}; install one, or set CC"
        )
    if not (headers / "Python.h").exists():
        raise FeatureNotSupported(f"the C API needs Python.h in {headers}; install your system's python3-dev package")
    linker = [
        f"-soname={library.name}",
        f"-rpath={python.parent}",
        "--disable-new-dtags",  # so that LD_LIBRARY_PATH cannot bring another Python
        "-znodelete",  # Python cannot be unloaded
    ]
    command = [*compiler, "-shared", "-fPIC", "-O1", "-pthread", f"-I{headers}", f"-I{HEADER.parent}", "-xc", "-"]
    command += ["-xnone", str(python), "-ldl", "-lm", "-o", str(library)]
    command += [word for option in linker for word in ("-Xlinker", option)]
    done = subprocess.run(command, input=source, capture_output=True, text=True, errors="replace")
    if done.returncode:
        raise CompileFailed(f"{compiler[0]} could not build the C API:\n{done.stderr.strip()}")
