"""This machine's NVIDIA driver, and whether it can run the installed torch and vLLM."""

import ctypes
import re
from importlib import metadata

from raypipe.util.errors import InputError

_FIRST_DRIVERS = {11: 450, 12: 525, 13: 580}  # the first driver series that runs each major version of CUDA


def check_driver() -> str | None:
    """Say which CUDA the driver runs, or return None if there is no driver. Raise InputError if it is old."""
    if not (supported := driver_cuda()):
        return None
    runs = f"CUDA {supported[0]}.{supported[1]}"
    for package, major in _built_for().items():
        # A driver runs any minor version of its CUDA, and all earlier major ones.
        if major > supported[0]:
            driver = f"driver {_FIRST_DRIVERS[major]} or later" if major in _FIRST_DRIVERS else "a newer one"
            raise InputError(
                f"The installed {package} is built for CUDA {major}, but this machine's NVIDIA driver runs "
                f"only up to {runs}. Install {driver}, or a build of {package} for CUDA {supported[0]}."
            )
    return f"the driver runs up to {runs}"


def driver_cuda() -> tuple[int, int] | None:
    """Return the newest CUDA that the driver runs, or None if there is no driver.

    The library is asked, and not the kernel, so that NVIDIA's forward-compatibility package counts.
    """
    version = ctypes.c_int()
    try:
        failed = ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
    except OSError:
        return None
    return None if failed else (version.value // 1000, version.value % 1000 // 10)


def card_bytes() -> float | None:
    """Return the memory of this machine's smallest GPU, or None if torch can use none."""
    import torch  # Imported late, since it takes seconds.

    cards = range(torch.cuda.device_count() if torch.cuda.is_available() else 0)
    return min((torch.cuda.get_device_properties(card).total_memory for card in cards), default=None)


def _built_for() -> dict[str, int]:
    """Return the major CUDA version of torch and of vLLM, for each that is installed in a CUDA build."""
    import torch

    built = {"torch": int(torch.version.cuda.partition(".")[0])} if torch.version.cuda else {}
    for vllm in metadata.distributions(name="vllm"):
        # A build for another CUDA than the release's own says so in its version, such as 0.32.0+cu129.
        names = [vllm.version, *(each for each in vllm.requires or () if "extra ==" not in each)]
        if found := re.search(r"[+\[-]cu(\d\d)", " ".join(names)):
            built["vLLM"] = int(found[1])
    return built
