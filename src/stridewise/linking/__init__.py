"""From steps to an image: where each buffer lies, what is computed ahead, and the table of launches."""
