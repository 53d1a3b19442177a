"""Features from many rounds of distorted gradients."""
