"""Drop-in replacements for other libraries' functions, with their signatures and conventions."""
