"""Makes an encoder faster in three steps: search for a layout, distil into it, and judge it."""
