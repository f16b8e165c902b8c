"""Compilation, dispatch, and all that differs between platforms."""
