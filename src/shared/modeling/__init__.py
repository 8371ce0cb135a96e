"""Model code that the trainer and the embedded server share."""
