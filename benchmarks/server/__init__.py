"""What ``serve.py`` needs: a load generator, and a plain server to compare with."""
