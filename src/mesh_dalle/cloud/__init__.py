"""Creates Cloud TPUs, starts a trainer on one and sees it through preemptions. No TensorFlow."""
