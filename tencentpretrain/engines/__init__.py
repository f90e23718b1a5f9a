"""Engines own one whole update: device, precision, backward pass, clipping and optimizer."""
