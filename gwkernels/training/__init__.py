"""Training: recipes, batches made on the device, tasks and the distributed loop."""
