"""The virtual environments that hold PyTorch, the exporters and ExecuTorch."""

import logging
import subprocess
import sys
import sysconfig
from pathlib import Path

from benchmarks.paths import CACHE, CHECKOUT


def torch_python() -> Path:
    """Returns the environment's interpreter, installing whatever is missing first."""
    return _python("torch")


def zoo_python() -> Path:
    """The same for the zoo's exporters, which borrow PyTorch from the other environment."""
    return _python("zoo", lender=torch_python())


def _python(name: str, lender: Path | None = None) -> Path:
    folder = CACHE / f"{name}-env"
    python = folder / "bin" / "python"
    requirements = CHECKOUT / "benchmarks" / f"requirements-{name}.txt"
    # Written last, so that an interrupted installation is resumed.
    installed = folder / "installed-requirements.txt"
    wanted = requirements.read_text()
    if not (python.exists() and installed.exists() and installed.read_text() == wanted):
        logging.getLogger(__name__).info("Installing %s in %s", requirements.name, folder)
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
        if lender:
            (_packages(python) / "torch.pth").write_text(f"{_packages(lender)}\n")
        install = [python, "-m", "pip", "install", "--quiet", "--no-compile", "-r", requirements]
        subprocess.run(install, stdout=sys.stderr, check=True)
        installed.write_text(wanted)
    return python


def _packages(python: Path) -> Path:
    return Path(sysconfig.get_path("purelib", "venv", {"base": str(python.parent.parent)}))
