"""Runs unedited Triton code on the emulator: a driver for Triton, and a stand-in for torch's GPU."""
