"""fling: fast, reproducible federated-learning research on PyTorch."""

__version__ = '0.4.0'
