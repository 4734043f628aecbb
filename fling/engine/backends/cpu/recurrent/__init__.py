"""``torch.lstm`` and ``torch.gru``. The inputs' products are taken for all times at once, and one kernel then goes
through the times. Sequences do not depend on each other, so the threads share out the batch.
"""
