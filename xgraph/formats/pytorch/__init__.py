"""PyTorch's own graphs. These modules import `torch`, so they load only once the user has."""
