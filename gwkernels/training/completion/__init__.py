"""Training the two networks of completion, and measuring it."""
