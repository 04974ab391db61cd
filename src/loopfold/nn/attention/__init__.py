"""The modules that mix a sequence: softmax attention, and those that can take its place."""
