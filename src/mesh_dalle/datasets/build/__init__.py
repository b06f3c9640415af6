"""The builder: from captioned images in any layout to a dataset."""
