"""What the commands do: forecasting files, evaluation, the papers' studies and their figures."""
