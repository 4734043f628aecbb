"""Packaging. The import name is ``fling``; the distribution is ``fling-federated``."""

import runpy
from pathlib import Path

from setuptools import find_packages, setup

HERE = Path(__file__).parent

EXTRAS = runpy.run_path(str(HERE / 'fling/utils/extras.py'))['EXTRAS']
EXTRAS['all'] = sorted({package for extra in EXTRAS.values() for package in extra})
EXTRAS['docs'] = ['mkdocs>=1.6,<2', 'pymdown-extensions>=10.16', 'pygments>=2.19']
EXTRAS['dev'] = [
    *EXTRAS['all'],
    *EXTRAS['docs'],
    'pytest',
    'pytest-xdist',
    'hypothesis',
    'playwright',
    'expecttest',
    'triton; sys_platform == "linux"',  # for the pretend GPUs, also beside torch's CPU build
    'openpyxl',
    'ruff',
    'mypy',
    'import-linter',
    'griffelib>=2.5',
]

setup(
    name='fling-federated',
    version='0.4.0',
    description='A fast, reproducible federated-learning research framework on PyTorch',
    long_description=(HERE / 'README.md').read_text(encoding='utf-8'),
    long_description_content_type='text/markdown',
    license='Apache-2.0',
    python_requires='>=3.11',
    packages=[*find_packages(include=['fling', 'fling.*']), 'fling.argzoo'],
    package_dir={'fling.argzoo': 'argzoo'},
    package_data={'': ['py.typed', '*.npz', '*.html', '*.txt'], 'fling.argzoo': ['*/*.py']},
    install_requires=[
        'torch>=2.11',
        'torchvision>=0.26',
        'torchmetrics>=1.6',
        'numpy>=2.0.2',
        'scipy>=1.15',
        'easydict>=1.13',
        'tensorboard>=2.18',
        'tqdm>=4.66.1',
        'pydantic>=2.7.4',
        'cloudpickle>=3.0',
        'safetensors>=0.5.3',
        'filelock>=3.13.1',
        'loky>=3.4.1',
        'psutil>=5.9.8',
        'pillow>=10.3',
        # for the CPU kernels
        'llvmlite>=0.45; sys_platform == "linux" and (platform_machine == "x86_64" or platform_machine == "aarch64")',
        'isal>=1.7',
        'sympy>=1.13.3',
        'networkx>=3.2',
    ],
    extras_require=EXTRAS,
    entry_points={'console_scripts': ['fling = fling.cli:main']},
)
