"""CUDA graphs for steps that carry small prompts, with KDA and MLA inside the graph."""
