"""Reading what people keep on disk: folders, text, JSON and tables."""
