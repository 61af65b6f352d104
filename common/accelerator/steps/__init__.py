"""From an update's micro-batches to one gradient and one optimizer step on every process."""
