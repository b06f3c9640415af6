"""Captioned images to TFRecords, and TFRecords to batches."""
