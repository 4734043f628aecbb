"""What each optional extra installs. ``setup.py`` reads this file, so it imports nothing."""

EXTRAS = {
    'serve': ['starlette>=1.5.1', 'uvicorn>=0.34', 'h11>=0.16', 'python-multipart>=0.0.32', 'httpx>=0.28.1'],
    'ray': ['ray>=2.56'],
    'report': ['matplotlib>=3.10'],
    'table': ['pyarrow>=19', 'python-calamine>=0.12'],
    'text': ['transformers>=5.27', 'pyarrow>=19'],
    'pretrained': ['transformers>=5.27', 'peft>=0.19', 'timm>=1.0.21', 'pyarrow>=19'],
    'quantize': ['torchao>=0.18'],
    'heart': ['scikit-learn>=1.5'],
    'wandb': ['wandb>=0.32'],
    'mlflow': ['mlflow-skinny>=3.19', 'sqlalchemy>=2', 'alembic>=1.13'],  # the last two for its default, local store
    'hub': ['datasets>=3.2'],
    'privacy': ['dp-accounting>=0.5', 'cryptography>=42'],
}
