"""Faster operators for particular hardware. Each back end is optional, and tests itself against torch."""
