"""GPUs that compute nothing, on which torch's real CUDA code runs.

The C files in runtime/ are preloaded in the place of the CUDA runtime, the driver, cuBLAS and NCCL.
Above them everything is real: argument checks, the allocator, the choice of attention kernel,
Inductor, Triton's compiler, c10d and DeepSpeed. That shows crashes and counts, not values or times.

    python tests/nullgpu COMMAND...

| Variable             | Meaning                                             |
| NULLGPU_COUNT        | how many RTX 4090s there are (1)                    |
| NULLGPU_MIB          | the memory of each (24100)                          |
| NULLGPU_FULL_CARD    | the number of a card that has no memory left        |
| NULLGPU_HANG=1       | collectives never end, as with broken peer-to-peer  |
| NULLGPU_OLD_DRIVER=1 | the driver is too old for torch's build             |
"""

import hashlib
import re
import subprocess
import sysconfig
import tempfile
from importlib.metadata import version
from pathlib import Path

from filelock import FileLock

_SOURCES = sorted(Path(__file__).parent.glob("runtime/*.[ch]"))
_SITE = Path(sysconfig.get_path("purelib"))
_HEADERS = [_SITE / "nvidia/cu13/include", _SITE / "triton/backends/nvidia/include"]
_NVIDIAS = r"\b_*(?:cuda[A-Z]|cu[A-Z]|cublas|cusolver|nccl[A-Z])\w+"


def is_possible():
    """Say whether this torch is a CUDA 13 build."""
    return (_SITE / "torch/lib/libtorch_cuda.so").exists() and _HEADERS[0].exists()


def environment():
    """Build the library if need be, and return the variables that put a process on it."""
    recipe = b"".join(path.read_bytes() for path in _SOURCES) + version("torch").encode()
    folder = Path(tempfile.gettempdir(), f"slotstack-nullgpu-{hashlib.sha1(recipe).hexdigest()}")
    library = folder / "libcuda.so.1"
    with FileLock(folder / "lock"):
        if not library.exists():
            _build(folder / "draft").rename(library)
    return {
        "LD_PRELOAD": str(library),
        "TRITON_LIBCUDA_PATH": str(folder),
        # Kernels chosen by made-up timings must never be reused on a real GPU.
        "TORCHINDUCTOR_CACHE_DIR": str(folder / "inductor"),
        "TRITON_CACHE_DIR": str(folder / "triton"),
    }


def _build(library):
    """Compile the sources. Any other function that torch or Triton may call just succeeds."""
    users = [*_SITE.glob("torch/lib/lib*cuda*.so"), *_SITE.glob("torch/lib/lib*nvrtc.so")]
    listing = [
        "nm",
        "--dynamic",
        "--undefined-only",
        *users,
        _SITE / "torch/lib/libtorch_python.so",
    ]
    wanted = subprocess.check_output(listing, text=True) + (_HEADERS[1] / "cuda.h").read_text()
    others = library.with_name("others.c")
    others.write_text(
        "static int succeed(void) { return 0; }\n"
        + "".join(
            f'int {name}(void) __attribute__((weak, alias("succeed")));\n'
            for name in set(re.findall(_NVIDIAS, wanted))
        )
    )
    options = ["-O1", "-Wall", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1"]
    sources = [path for path in _SOURCES if path.suffix == ".c"]
    includes = [f"-isystem{folder}" for folder in _HEADERS]
    subprocess.run(["gcc", *options, *includes, *sources, others, "-o", library], check=True)
    return library
