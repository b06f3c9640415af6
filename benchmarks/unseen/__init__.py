"""Drawing what was never seen, beside DALLE-pytorch, for equal training time: python -m benchmarks.unseen"""
