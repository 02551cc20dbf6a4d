"""What users call: input checks, chunking and completion."""
