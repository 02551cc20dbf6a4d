"""Figures, drawn with no pyplot, so that they need no display and leave no global state."""
