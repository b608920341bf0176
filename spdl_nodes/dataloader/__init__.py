"""The drop-in `DataLoader`. See docs/dataloader.md, and docs/architecture.md for its parts."""
