"""Captioned images in, a trained text-to-image model out."""
