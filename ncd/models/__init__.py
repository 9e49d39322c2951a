"""Networks whose `forward(panels)` scores the candidates. Their losses and optimizers are in `ncd.recipes`."""
