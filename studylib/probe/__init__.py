"""A small vision-language model to train from scratch on a frozen encoder's features."""
