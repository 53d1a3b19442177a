"""One reader for each file format. They know nothing of clients, splits or scaling."""
