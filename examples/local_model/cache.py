"""Download llama.cpp and the model into the user's cache directory, if they are missing."""

import asyncio
import fcntl
import os
import shutil
import sys
import threading

import platformdirs
lazy import rattler
lazy from convert import convert_to_gguf
lazy from huggingface_hub import snapshot_download
lazy from tqdm import tqdm

CACHE_DIRECTORY = platformdirs.user_cache_path("errands") / "local-model"
LLAMA_PREFIX = CACHE_DIRECTORY / "llama.cpp"
LLAMA_MARKER_FILE = LLAMA_PREFIX / "installed"
MODEL_FILE = CACHE_DIRECTORY / "smollm3-3b.gguf"
REPOSITORY = "HuggingFaceTB/SmolLM3-3B"


def install_missing() -> None:
    CACHE_DIRECTORY.mkdir(parents=True, exist_ok=True)
    with (CACHE_DIRECTORY / "lock").open("w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            print("Waiting for another process to install the local model.", file=sys.stderr)
            fcntl.flock(lock, fcntl.LOCK_EX)
        if not (LLAMA_MARKER_FILE.exists() and MODEL_FILE.exists()):
            confirm_download()
        if not LLAMA_MARKER_FILE.exists():
            asyncio.run(install_llama())
        if not MODEL_FILE.exists():
            install_model()


def confirm_download() -> None:
    lines = ["With no ANTHROPIC_API_KEY, a small open model runs on this machine, in about 4 GB of memory."]
    lines.append(f"This downloads, once, into {CACHE_DIRECTORY}:")
    if not LLAMA_MARKER_FILE.exists():
        lines.append("  0.2 GB  llama.cpp, from conda-forge")
    if not MODEL_FILE.exists():
        lines.append(f"  6.2 GB  {REPOSITORY}, from huggingface.co (10 GB of disk while converting, then 3.3 GB)")
    print(*lines, sep="\n", file=sys.stderr)
    if sys.stdin.isatty():
        print("Continue? [y/N] ", end="", file=sys.stderr, flush=True)
        if sys.stdin.readline().strip().lower() not in ("y", "yes"):
            sys.exit("Nothing was downloaded. Set ANTHROPIC_API_KEY to use Claude instead.")


async def install_llama() -> None:
    # Without the build string, Linux may get a far larger build for a GPU.
    spec = "llama.cpp ==9222 cpu*" if sys.platform == "linux" else "llama.cpp ==9222"
    records = await rattler.solve(["conda-forge"], [spec], virtual_packages=rattler.VirtualPackage.detect())
    # A conda prefix is not relocatable, so a marker file records that the installation is complete.
    shutil.rmtree(LLAMA_PREFIX, ignore_errors=True)
    await rattler.install(records, LLAMA_PREFIX, cache_dir=CACHE_DIRECTORY / "packages")
    shutil.rmtree(CACHE_DIRECTORY / "packages")
    LLAMA_MARKER_FILE.touch()


def install_model() -> None:
    tqdm.set_lock(threading.RLock())  # The default is a semaphore, which would be reported as leaked after the exec.
    # Mirrors set this to years to mean no timeout, but httpcore2 raises OverflowError above 24 days.
    os.environ["HF_HUB_ETAG_TIMEOUT"] = str(min(int(os.environ.get("HF_HUB_ETAG_TIMEOUT", 10)), 86_400))
    download_directory = CACHE_DIRECTORY / "download"
    snapshot_download(REPOSITORY, local_dir=download_directory, allow_patterns=["*.json", "model-*.safetensors"])
    temporary_file = download_directory / MODEL_FILE.name
    convert_to_gguf(download_directory, temporary_file)
    with temporary_file.open("rb") as file:
        os.fsync(file)
    temporary_file.rename(MODEL_FILE)
    shutil.rmtree(download_directory)
