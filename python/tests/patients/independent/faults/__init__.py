"""Each class replaces a step of a base kernel with a mistake, and names the mistake's `kind`."""
