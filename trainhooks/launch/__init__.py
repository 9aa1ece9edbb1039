"""What ``trainhooks launch`` does: keep one command going until it has finished. No torch."""
