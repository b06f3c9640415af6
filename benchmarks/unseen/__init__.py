"""Drawing what was never seen: python -m benchmarks.unseen"""
