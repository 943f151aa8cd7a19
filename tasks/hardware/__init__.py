"""Finding a machine's cores and GPUs, and checking that torch can use them.

Only the module `devices` imports torch.
"""
