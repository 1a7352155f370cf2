"""The Ray backend: workers, node agents and the hosting of trainables."""
