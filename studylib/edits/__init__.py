"""The edits that a subject can be measured under."""
