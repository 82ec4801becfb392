"""How AITER's paired causal forwards deal out their work in batch mode. Neighbouring workgroups run on other dies."""

from typing import NamedTuple

from fmha_ref.gpu.plan import Dim3

DIES = 8


class HeadsToDies(NamedTuple):
    """Of each eight heads, every one runs on a die of its own."""

    tiles: int  # of the grid

    def taken(self, place: Dim3) -> Dim3:
        """The work of the workgroup that has this place in the grid."""
        tile, head, batch = place
        tile, die = divmod(head % DIES * self.tiles + tile, DIES)
        return tile, head - head % DIES + die, batch

    def taker(self, work: Dim3) -> Dim3:
        """The reverse of `taken`."""
        tile, head, batch = work
        within, tile = divmod(tile * DIES + head % DIES, self.tiles)
        return tile, head - head % DIES + within, batch


class TilesToDies(NamedTuple):
    """Each die takes an eighth of a head's tiles, in one run. Those that are left over stay where they are."""

    tiles: int  # of the grid

    def taken(self, place: Dim3) -> Dim3:
        """The work of the workgroup that has this place in the grid."""
        tile, head, batch = place
        run = self.tiles // DIES
        step, die = divmod(tile, DIES)
        return (die * run + step if step < run else tile), head, batch

    def taker(self, work: Dim3) -> Dim3:
        """The reverse of `taken`."""
        tile, head, batch = work
        run = self.tiles // DIES
        if tile >= run * DIES:
            return work
        die, step = divmod(tile, run)
        return step * DIES + die, head, batch
