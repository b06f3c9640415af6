"""What runs the steps: a small interface, then Estimator and XLA. Only these know sessions, hooks or devices."""
