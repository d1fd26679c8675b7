"""The names in gpu_check.py's results. The report reads them without importing PyTorch."""

# The cases that are no single function of cylos's.
COPY, STEP = "A copy of 1 GiB", "A step of Qwen2 0.5B on 8x2048 tokens"

# The contenders.
CUPY, TORCH, EAGER, COMPILED = "CuPy", "cylos.torch", "eager", "torch.compile"
LIGER, CUT, PRODUCTS = "Liger-Kernel", "Cut Cross-Entropy", "products"
FUSED, OF_LOGITS, NO_HEAD = "fuse_head", "causal_lm_loss", "no head"
UNCHECKED = "check=False"
OURS = CUPY, TORCH, UNCHECKED, FUSED, OF_LOGITS
