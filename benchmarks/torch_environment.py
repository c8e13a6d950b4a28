"""The virtual environment that holds PyTorch, the exporters and ExecuTorch."""

import logging
import subprocess
import sys
from pathlib import Path

from benchmarks.paths import CACHE, CHECKOUT

_FOLDER = CACHE / "torch-env"
_REQUIREMENTS = CHECKOUT / "benchmarks" / "requirements-torch.txt"


def torch_python() -> Path:
    """Returns the environment's interpreter, installing whatever is missing first."""
    python = _FOLDER / "bin" / "python"
    # Written last, so that an interrupted installation is resumed.
    installed = _FOLDER / "installed-requirements.txt"
    wanted = _REQUIREMENTS.read_text()
    if not (python.exists() and installed.exists() and installed.read_text() == wanted):
        logging.getLogger(__name__).info("Installing PyTorch and ExecuTorch in %s", _FOLDER)
        subprocess.run([sys.executable, "-m", "venv", _FOLDER], check=True)
        install = [python, "-m", "pip", "install", "--quiet", "--no-compile", "-r", _REQUIREMENTS]
        subprocess.run(install, stdout=sys.stderr, check=True)
        installed.write_text(wanted)
    return python
