"""What datasets have in common: settings, classes, splits, scaling, and shares for clients."""
