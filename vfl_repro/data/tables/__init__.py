"""From the cells of a table to labels and features, whatever file they came from."""
