"""All that knows transformers: loading, tokenization, images, hook points, precision and the self-check."""
