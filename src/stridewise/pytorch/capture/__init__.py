"""From a captured graph to regions."""
