"""What enters a bottom's last convolution, from that layer's own gradient."""
