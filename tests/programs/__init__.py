"""Whole user programs made from a seed, to compare the fast engines with the plain one.

``models`` and ``hooks`` hold the pieces, ``source`` joins some into a program, and ``comparison`` runs it.
"""
