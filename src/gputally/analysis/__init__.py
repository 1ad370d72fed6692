"""Pure calculations on the model."""
