"""What every device shares on the way from a graph to its kernels: rewrites, then lowering."""
