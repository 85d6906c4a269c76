"""The dataset on disk, and reading it through memory maps. See docs/format.md."""
