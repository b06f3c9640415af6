"""The Cloud TPU API: naming, ordering, watching and deleting TPUs."""
