"""The choices: how to shard, what to chunk, what to recompute, and the frontier of time against memory."""
