"""What runs an experiment: the clients' store, the dispatcher, rounds, callbacks and checkpoints."""
