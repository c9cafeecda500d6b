"""Planning with torch at hand: its switches, candidates measured against ATen, and plans that can be called."""
