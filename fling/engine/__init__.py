"""How local steps are computed: by stock PyTorch, one client at a time on faster kernels, or stacked."""
