"""From a dataset to batches on the device: order, random draws, gather, transfer, task."""
