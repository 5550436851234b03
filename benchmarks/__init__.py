"""lipkern beside plain PyTorch. `python -m benchmarks --help` lists the options."""
