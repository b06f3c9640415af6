"""Picture quality on Fashion-MNIST, beside a modern peer, for equal training time: python -m benchmarks.quality"""
