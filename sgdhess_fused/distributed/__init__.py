"""DTensor helpers, what each data-parallel wrapper allows, and `shard`."""
