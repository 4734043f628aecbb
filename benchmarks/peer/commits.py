"""The package as it was at another commit, to run beside the working tree's."""

import io
import subprocess
import tarfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]


def unpack(commit: str, folder: Path) -> Path:
    """Put that commit's ``fling`` and ``argzoo`` into ``folder``, which can then lead ``PYTHONPATH``."""
    archive = subprocess.run(
        ['git', 'archive', commit, 'fling', 'argzoo'], cwd=ROOT, check=True, stdout=subprocess.PIPE
    )
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as tar:
        tar.extractall(folder, filter='data')
    return folder
