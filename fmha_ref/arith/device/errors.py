"""How work on a GPU gives up."""


class NeedsCpu(Exception):
    """The GPU cannot give the CPU's bits for this work. The message is the reason, as a clause for the user."""
