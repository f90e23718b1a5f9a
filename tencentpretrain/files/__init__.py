"""Reading the text files that users bring, and writing files that are never half there."""
