"""The public calls on per-sample gradients."""
