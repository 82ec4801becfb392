"""What a checkout of CK dispatches: its generator is run, and the dispatcher that it writes is followed."""
