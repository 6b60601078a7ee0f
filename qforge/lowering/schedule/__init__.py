"""From the integer graph to instructions for one NPU, in five stages.

1. Group. The primitives of a layer run together, tile by tile. An accumulator always shares a tile with its
   requantize, so one with two readers is computed twice.
2. Place. A tensor between layers stays on the chip if it finds room in the lower half of the memory. The
   others share the DDR arena by their lifetimes.
3. Fuse, if the config asks for it. Fused layers compute each tile's border again instead of storing their
   tensor. A tensor that is also read outside the group is still stored.
4. Tile. The output is halved, or divided among the cores, along whichever axis costs least, until the tile
   fits and no further division saves time. Sums are never divided, so tiling changes no bit.
5. Order. Tiles go to the cores in turn and use spare buffers, so that loads, work and stores overlap.

If a group's smallest tile does not fit, the scheduler gives up its spare buffers and then splits the group.
If a single op still does not fit, as with a long sort, its engine works in DDR. An accumulator that would
need over 16,384 tiles is an error. Single constants, and a Gather's table that is larger than its result, are
read in place. Weights of up to 4 bits travel two to a byte.
"""

from qforge.lowering.schedule.scheduler import schedule

__all__ = ["schedule"]
