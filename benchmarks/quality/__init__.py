"""Picture quality on Fashion-MNIST, beside DALLE-pytorch, for equal training time: python -m benchmarks.quality"""
