"""The policy for causal language models: prefix-tree packing, attention, the output head and the export."""
