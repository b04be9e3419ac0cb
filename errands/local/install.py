"""Install one conda-forge package. It runs as a subprocess, to isolate the event loop, threads and umask."""

import asyncio
import sys
from pathlib import Path

import rattler


async def install_package(spec: str, prefix: Path) -> None:
    records = await rattler.solve(["conda-forge"], [spec], virtual_packages=rattler.VirtualPackage.detect())
    megabytes = sum(record.size or 0 for record in records) / 1e6
    print(f"Fetching {len(records)} packages (up to {megabytes:.0f} MB)...", file=sys.stderr)
    # Use a private cache: linked files keep their modes, and a shared cache may have been written with another umask.
    await rattler.install(records, prefix, cache_dir=prefix.parent / "packages")


if __name__ == "__main__":
    try:
        asyncio.run(install_package(sys.argv[1], Path(sys.argv[2])))
    except (Exception, KeyboardInterrupt) as error:
        print(error)
        sys.exit(1)
