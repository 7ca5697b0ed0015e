"""Queues: names whose rows have keys, and are leased to consumers."""
