"""Puts a Python function at the other end of the doctor's protocol (docs/doctor-protocol.md).

The command embeds this package and runs it in the user's interpreter, so it may import nothing of Heedful's.
"""
